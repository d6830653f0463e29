"""Model directories to and from transformers, and a real one from the hub's cache."""

import numpy as np
import safetensors.numpy

import mmstore as mm
from tests.bits import assert_same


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
