"""A real language model with tied embeddings, through a file and mapped from one."""

import torch

import mmstore as mm


def test_distilgpt2_gives_identical_logits(distilgpt2, path):
    from transformers import GPT2LMHeadModel

    source = GPT2LMHeadModel.from_pretrained(distilgpt2).eval()
    tokens = torch.tensor([[464, 3290, 318, 257, 922]])
    with torch.no_grad():
        source(tokens)  # torch's first threaded pass in a process may give other bits
        expected = source(tokens).logits
    mm.save(source, path)

    store = mm.open(path)
    assert (
        store["lm_head.weight"].numpy().ctypes.data
        == store["transformer.wte.weight"].numpy().ctypes.data
    )
    distinct = sum(parameter.nbytes for parameter in source.parameters())
    assert distinct < path.stat().st_size < 1.01 * distinct

    with torch.device("meta"):
        loaded, served = (GPT2LMHeadModel(source.config).eval() for _ in range(2))
    mm.load(path, into=loaded)
    mm.map_network(path, served, "r")
    for model in (loaded, served):
        assert model.lm_head.weight is model.transformer.wte.weight
        with torch.no_grad():
            assert torch.equal(model(tokens).logits, expected)
