"""What real oneDNN does, as recorded in tests/data/onednn."""

import json
from pathlib import Path

ONEDNN = json.loads((Path(__file__).parents[1] / "data/onednn/layouts.json").read_text())
DTYPES = {
    "f32": "float32",
    "f16": "float16",
    "bf16": "bfloat16",
    "s32": "int32",
    "s8": "int8",
    "u8": "uint8",
}
