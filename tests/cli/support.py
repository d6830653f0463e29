from pathlib import Path

import numpy as np


def flip(path, values):
    """Change one bit of where a file holds `values`."""
    data = bytearray(Path(path).read_bytes())
    data[data.index(np.asarray(values).tobytes())] ^= 1
    Path(path).write_bytes(data)
