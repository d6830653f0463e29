"""Model directories to and from transformers, and a real one from the hub's cache."""

import os
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
import torch

import mmstore as mm
from mmstore import hf
from tests.bits import assert_same
from tests.hf.test_models import matrices
from tests.real.conftest import download
from tests.training.support import is_mapped

# The auto class of each. The first three are small enough to be tried always.
MODELS = {
    "distilbert/distilgpt2": "AutoModelForCausalLM",
    "sentence-transformers/all-MiniLM-L6-v2": "AutoModel",
    "openai/whisper-tiny": "AutoModelForSpeechSeq2Seq",
    "openai-community/gpt2": "AutoModelForCausalLM",
    "google-t5/t5-small": "AutoModelForSeq2SeqLM",
    "distilbert/distilbert-base-uncased": "AutoModelForMaskedLM",
    "microsoft/resnet-50": "AutoModelForImageClassification",
    "HuggingFaceTB/SmolLM2-135M-Instruct": "AutoModelForCausalLM",
}


def outputs(model):
    torch.manual_seed(0)
    tokens = torch.randint(100, 1000, (1, 6))
    shape = {"input_features": (1, 80, 3000), "pixel_values": (1, 3, 64, 64)}
    name = model.main_input_name
    inputs = {name: torch.randn(shape[name]) if name in shape else tokens}
    more = {"decoder_input_ids": tokens} if model.config.is_encoder_decoder else {}
    with torch.no_grad():
        return model(**inputs, **more)[0]


@pytest.mark.parametrize("name", list(MODELS)[: None if os.getenv("MMSTORE_ALL_MODELS") else 3])
def test_a_model_opens_from_the_hub_and_from_a_native_file(tmp_path, name):
    import transformers

    cls, file = getattr(transformers, MODELS[name]), download(name, "model.safetensors")
    theirs, by_name = cls.from_pretrained(name), hf.from_pretrained(cls, name)
    assert all(is_mapped(p, Path(file)) for p in matrices(by_name))
    assert torch.equal(outputs(by_name), outputs(theirs))

    hf.save_pretrained(by_name, tmp_path)
    native, report = hf.from_pretrained(cls, tmp_path, output_loading_info=True)
    assert not any(report.values())
    assert all(is_mapped(p, tmp_path / "model.mms") for p in matrices(native))
    assert_same(native.state_dict(), theirs.state_dict())
    if theirs.can_generate():
        assert native.generation_config.to_diff_dict() == theirs.generation_config.to_diff_dict()
    # The last bits of a product depend on how its weights are aligned.
    for parameter in theirs.parameters():
        parameter.data = parameter.data.clone()
    assert torch.equal(outputs(native), outputs(theirs))


def test_a_directory_in_the_hubs_cache_opens(distilgpt2):
    expected = safetensors.numpy.load_file(distilgpt2 / "model.safetensors")
    with mm.open(distilgpt2) as store:
        assert sorted(store) == sorted(expected)
        assert all(np.array_equal(store[name], expected[name]) for name in expected)


def test_transformers_reads_what_mmstore_writes_and_the_reverse(tmp_path):
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    config = LlamaConfig(vocab_size=32, num_hidden_layers=2, tie_word_embeddings=True, **sizes)
    source = LlamaForCausalLM(config)
    source.save_pretrained(theirs := tmp_path / "theirs", max_shard_size=4000)
    assert len(list(theirs.glob("*.safetensors"))) > 1
    assert_same(mm.load(theirs, into=LlamaForCausalLM(config)).state_dict(), source.state_dict())

    config.save_pretrained(ours := tmp_path / "ours")
    mm.save(source, ours / "model.safetensors")
    loaded, report = LlamaForCausalLM.from_pretrained(ours, output_loading_info=True)
    assert not any(report.values())
    assert_same(loaded.state_dict(), source.state_dict())
    assert loaded.lm_head.weight is loaded.model.embed_tokens.weight
