"""`from_pretrained` and `save_pretrained`, on small models."""

import os
import sys

import peft
import pytest
import torch
import transformers as tf

import mmstore as mm
from mmstore import hf
from tests.bits import assert_same
from tests.hf.runs import gpt2
from tests.training.support import is_mapped

TOKENS = torch.arange(6)[None]
SIZES = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}


def matrices(model):
    """Return the weights that are to be mapped. transformers copies a tied bias."""
    return [p for p in model.parameters() if p.ndim > 1]


def experts():
    sizes = {"vocab_size": 32, "num_key_value_heads": 2, "num_local_experts": 2, **SIZES}
    return tf.MixtralForCausalLM(tf.MixtralConfig(num_hidden_layers=1, **sizes))


@pytest.mark.parametrize("make", [gpt2, experts, lambda: gpt2().bfloat16()])
@pytest.mark.parametrize("is_auto", [False, True])
def test_a_saved_model_comes_back_on_its_file(tmp_path, make, is_auto):
    source = make().eval()
    source.generation_config.max_new_tokens = 2
    hf.save_pretrained(source, tmp_path / "new")
    cls = tf.AutoModelForCausalLM if is_auto else type(source)
    model, report = hf.from_pretrained(cls, tmp_path / "new", output_loading_info=True)
    assert type(model) is type(source) and not any(report.values()) and not model.training
    assert all(is_mapped(p, tmp_path / "new/model.mms") for p in matrices(model))
    assert_same(model.state_dict(), source.state_dict())
    assert len(list(model.parameters())) == len(list(source.parameters()))
    assert model.generation_config.max_new_tokens == 2
    assert model.name_or_path == str(tmp_path / "new")
    assert torch.equal(model(TOKENS).logits, source(TOKENS).logits)


@pytest.fixture
def saved(tmp_path):
    hf.save_pretrained(source := gpt2().eval(), tmp_path)
    return source


@pytest.mark.usefixtures("posix_rename")
def test_training_leaves_the_file_alone_and_can_be_saved_over_it(tmp_path, saved):
    model = hf.from_pretrained(tf.GPT2LMHeadModel, tmp_path)
    model(TOKENS, labels=TOKENS).loss.backward()
    torch.optim.SGD(model.parameters(), 1).step()
    assert_same(mm.load(tmp_path / "model.mms", into=gpt2()).state_dict(), saved.state_dict())
    hf.save_pretrained(torch.nn.DataParallel(model), tmp_path)
    assert_same(hf.from_pretrained(tf.GPT2LMHeadModel, tmp_path).state_dict(), model.state_dict())


def test_arguments_mean_what_they_do_to_transformers(tmp_path, saved):
    saved.save_pretrained(tmp_path / "theirs")
    options = {"num_labels": 3, "dtype": "float16", "attn_implementation": "eager", "token": False}
    for cls in (tf.AutoModelForSequenceClassification, tf.GPT2ForSequenceClassification):
        torch.manual_seed(0)
        theirs = cls.from_pretrained(tmp_path / "theirs", **options)
        torch.manual_seed(0)
        ours = hf.from_pretrained(cls, tmp_path.parent, subfolder=tmp_path.name, **options)
        assert_same(ours.state_dict(), theirs.state_dict())
        assert ours.config._attn_implementation == "eager" and ours.score.out_features == 3


def test_any_native_state_dict_beside_a_config_serves(tmp_path):
    (source := gpt2()).config.save_pretrained(tmp_path)
    mm.save(source, tmp_path / "weights.mms")
    for path in (tmp_path, tmp_path / "weights.mms"):
        assert_same(hf.from_pretrained(tf.GPT2LMHeadModel, path).state_dict(), source.state_dict())
    mm.save({"model": source, "step": 1}, tmp_path / "run.mms")
    with pytest.raises(mm.FormatError, match="several models"):
        hf.from_pretrained(tf.GPT2LMHeadModel, tmp_path)
    with pytest.raises(mm.MismatchError, match="not a model's state dict"):
        hf.from_pretrained(tf.GPT2LMHeadModel, tmp_path / "run.mms")
    (tmp_path / "config.json").unlink()
    with pytest.raises(mm.FormatError, match=r"no config\.json"):
        hf.from_pretrained(tf.GPT2LMHeadModel, tmp_path / "weights.mms")


def test_neither_loader_takes_the_weights_of_an_earlier_save(tmp_path, saved):
    (later := gpt2()).save_pretrained(tmp_path)
    with pytest.raises(mm.FormatError, match=r"both model\.mms and model\.safetensors"):
        hf.from_pretrained(tf.GPT2LMHeadModel, tmp_path)
    theirs = hf.from_pretrained(tf.GPT2LMHeadModel, tmp_path, use_safetensors=True)
    assert_same(theirs.state_dict(), later.state_dict())
    if sys.platform == "linux":  # the mapping is not ours, so only /proc knows of it
        assert all(is_mapped(p, tmp_path / "model.safetensors") for p in matrices(theirs))
    with pytest.warns(RuntimeWarning, match=r"model\.safetensors\.old"):
        hf.save_pretrained(saved, tmp_path)
    with pytest.raises(OSError, match="no file named"):
        tf.GPT2LMHeadModel.from_pretrained(tmp_path)
    assert_same(hf.from_pretrained(tf.GPT2LMHeadModel, tmp_path).state_dict(), saved.state_dict())


def test_damage_is_found(tmp_path, saved):
    data = (path := tmp_path / "model.mms").read_bytes()
    weight = saved.lm_head.weight.detach().numpy().tobytes()
    path.write_bytes(data.replace(weight, weight[::-1]))
    with pytest.raises(mm.CorruptError, match="wte"):
        hf.from_pretrained(tf.GPT2LMHeadModel, tmp_path, verify=True)
    os.truncate(path, len(data) // 2)
    with pytest.raises(mm.CorruptError):
        hf.from_pretrained(tf.GPT2LMHeadModel, tmp_path)


def test_a_failed_save_changes_nothing(tmp_path, saved):
    before = {path.name: path.read_bytes() for path in tmp_path.iterdir()}
    with pytest.raises(mm.UnsupportedError, match="meta"):
        hf.save_pretrained(experts().to("meta"), tmp_path)
    with pytest.raises(mm.UnsupportedError, match="not a model of transformers"):
        hf.save_pretrained(torch.nn.Linear(1, 1), tmp_path)
    assert {path.name: path.read_bytes() for path in tmp_path.iterdir()} == before


def test_an_adapter_finds_its_native_base(tmp_path, saved):
    config = peft.LoraConfig(r=2, init_lora_weights=False, fan_in_fan_out=True)
    tuned = peft.get_peft_model(hf.from_pretrained(tf.GPT2LMHeadModel, tmp_path), config).eval()
    hf.save_pretrained(tuned, tmp_path / "adapter")
    model = hf.from_pretrained(tf.AutoModelForCausalLM, tmp_path / "adapter")
    assert torch.equal(model(TOKENS).logits, tuned(TOKENS).logits)
    assert not torch.equal(model(TOKENS).logits, saved(TOKENS).logits)


@pytest.mark.parametrize("library", ["bitsandbytes", "Int8", "Float8", "Intx"])
def test_a_model_that_transformers_has_quantized_comes_back(tmp_path, library):
    from torchao import quantization

    sizes = SIZES | {"hidden_size": 64, "intermediate_size": 64, "vocab_size": 32}
    tf.LlamaForCausalLM(tf.LlamaConfig(num_hidden_layers=1, **sizes)).save_pretrained(tmp_path)
    if library == "bitsandbytes":
        how = tf.BitsAndBytesConfig(load_in_4bit=True)
    else:
        how = tf.TorchAoConfig(getattr(quantization, f"{library}WeightOnlyConfig")(version=2))
    source = tf.AutoModelForCausalLM.from_pretrained(tmp_path, quantization_config=how)
    hf.save_pretrained(source, tmp_path / "small")
    model = hf.from_pretrained(tf.AutoModelForCausalLM, tmp_path / "small")
    assert torch.equal(model(TOKENS).logits, source(TOKENS).logits)


def test_a_model_with_its_own_code_comes_back(tmp_path, monkeypatch):
    (tmp_path / "mine.py").write_text(
        "import transformers as tf\n"
        "class Config(tf.GPT2Config):\n    model_type = 'mine'\n"
        "class Model(tf.GPT2LMHeadModel):\n    config_class = Config\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(tf.dynamic_module_utils, "HF_MODULES_CACHE", str(tmp_path / "modules"))
    import mine

    mine.Config.register_for_auto_class()
    mine.Model.register_for_auto_class("AutoModelForCausalLM")
    source = mine.Model(mine.Config(vocab_size=32, n_embd=8, n_layer=1, n_head=2))
    hf.save_pretrained(source, tmp_path / "saved")
    model = hf.from_pretrained(tf.AutoModelForCausalLM, tmp_path / "saved", trust_remote_code=True)
    assert type(model).__name__ == "Model"
    assert_same(model.state_dict(), source.state_dict())


def test_an_adapter_beside_its_base_is_applied_under_its_name(tmp_path, saved):
    config = peft.LoraConfig(r=2, init_lora_weights=False, fan_in_fan_out=True)
    hf.save_pretrained(tuned := peft.get_peft_model(saved, config).eval(), tmp_path)
    model = hf.from_pretrained(tf.GPT2LMHeadModel, tmp_path, adapter_name="mine")
    assert model.active_adapters() == ["mine"]
    assert torch.equal(model(TOKENS).logits, tuned(TOKENS).logits)


@pytest.mark.usefixtures("posix_rename")
def test_a_file_never_gives_a_random_model(tmp_path, saved):
    mm.save(torch.nn.DataParallel(saved), tmp_path / "model.mms")
    assert_same(hf.from_pretrained(tf.GPT2LMHeadModel, tmp_path).state_dict(), saved.state_dict())
    for other in (torch.nn.Linear(1, 1), {"model": saved, "rng": torch.get_rng_state()}):
        mm.save(other, tmp_path / "model.mms")
        with pytest.raises(mm.MismatchError, match=r"no weight of a GPT2|not a model's state"):
            hf.from_pretrained(tf.GPT2LMHeadModel, tmp_path)


def test_a_base_model_opens_from_the_file_of_one_with_a_head(tmp_path):
    text = {"vocab_size": 32, "num_hidden_layers": 1, "num_key_value_heads": 2, **SIZES}
    vision = {"depth": 1, "embed_dim": 16, "hidden_size": 16, "num_heads": 2}
    config = tf.Qwen2VLConfig(text_config=text, vision_config=vision)
    hf.save_pretrained(source := tf.Qwen2VLForConditionalGeneration(config), tmp_path)
    assert_same(hf.from_pretrained(tf.AutoModel, tmp_path).state_dict(), source.model.state_dict())


def test_a_wrong_call_is_explained(tmp_path, saved):
    for call, advice in [
        (lambda: hf.from_pretrained(tmp_path, tf.AutoModel), "the call is"),
        (lambda: hf.save_pretrained(tmp_path, saved), "the call is"),
        (lambda: hf.save_pretrained(saved, tmp_path / "model.mms"), "pass the directory"),
        (lambda: hf.from_pretrained(tf.AutoTokenizer, tmp_path), "its own from_pretrained"),
    ]:
        with pytest.raises(mm.UnsupportedError, match=advice):
            call()


def test_a_file_of_transformers_own_is_refused_with_the_remedy(tmp_path):
    mm.save({"w": torch.ones(1)}, file := tmp_path / "model.safetensors")
    with pytest.raises(mm.UnsupportedError, match="Pass the directory"):
        hf.from_pretrained(tf.AutoModel, file)
