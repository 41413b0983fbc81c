"""`apogee.patch` on transformers' models, and where people train them. It takes the GPU if there is one."""

import copy
import io
import sys
from pathlib import Path

import pytest
import torch
import transformers

import apogee

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from support.language_models import FAMILIES, assert_alike, batch, distance, gradients, tiny_model, twins

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
BATCH = batch(DEVICE)


@pytest.fixture(autouse=True)
def kernels_on_a_gpu(monkeypatch):
    monkeypatch.setenv("APOGEE_BACKEND", "kernels" if DEVICE == "cuda" else "auto")


@pytest.fixture
def computed_logits(calls_of):
    from apogee._patch.deferred_logits import _Family

    return calls_of(_Family, "compute")


@pytest.mark.parametrize("family", FAMILIES)
def test_a_family_matches_its_twin_without_logits(family, computed_logits):
    stock, patched, report = twins(family, DEVICE)
    assert {kind for _, kind, outcome in report._rows if outcome == "patched"} == FAMILIES[family][0], report
    assert not report.notes
    exact = gradients(stock, BATCH)
    assert_alike(gradients(patched, BATCH), exact)
    theirs, ours = (distance(gradients(each, BATCH, torch.bfloat16), exact) for each in (stock, patched))
    assert all(ours[name] <= 2 * max(theirs.values()) for name in ours), (ours, theirs)
    assert not computed_logits


@pytest.mark.parametrize(
    "family, narrowed",
    [
        ("qwen3", {"input_layernorm", "post_attention_layernorm"}),
        ("gemma2", {"input_layernorm", "pre_feedforward_layernorm"}),
        ("mixtral", {"input_layernorm"}),
        ("gpt2", {"ln_1", "ln_2"}),
        ("olmo2", set()),
    ],
)
def test_only_norms_that_feed_matrix_products_are_narrowed(family, narrowed):
    _, patched, _ = twins(family)
    forwards = {name: vars(each).get("forward") for name, each in patched.named_modules()}
    found = {name.rpartition(".")[2] for name, f in forwards.items() if f and getattr(f.args[1], "narrows", False)}
    assert found == narrowed


def test_logits_can_be_read_after_the_step():
    stock, patched, _ = twins("gemma2", DEVICE)
    wanted, outputs = stock(**BATCH).logits, patched(**BATCH)
    outputs.loss.backward()
    apogee.optim.AdamW(patched.parameters(), lr=1.0).step()
    torch.testing.assert_close(outputs.logits, wanted, check_stride=False, allow_subclasses=True, rtol=1e-4, atol=1e-4)


def test_micro_batches_add_up_and_ignored_labels_give_what_they_gave():
    stock, patched, _ = twins("llama", DEVICE)
    inputs = dict(BATCH, num_items_in_batch=33)
    assert_alike(gradients(patched, inputs), gradients(stock, inputs))
    ignored = dict(BATCH, labels=torch.full_like(BATCH["labels"], -100))
    found = gradients(patched, ignored)
    assert found.pop("loss").isnan() and not any(each.any() for each in found.values())
    assert patched(**ignored, num_items_in_batch=5).loss.item() == 0


def test_generate():
    stock, patched, _ = twins("qwen3", DEVICE)
    texts = [each.eval().generate(BATCH["input_ids"], max_new_tokens=6, do_sample=False) for each in (stock, patched)]
    assert torch.equal(*texts)


@pytest.mark.parametrize("reentrant", [False, True])
def test_gradient_checkpointing(reentrant):
    stock, patched, _ = twins("llama", DEVICE)
    wanted = gradients(patched, BATCH, torch.bfloat16)
    patched.gradient_checkpointing_enable({"use_reentrant": reentrant})
    assert_alike(gradients(patched, BATCH), gradients(stock, BATCH))
    assert_alike(gradients(patched, BATCH, torch.bfloat16), wanted, 1e-3)


@pytest.mark.parametrize("patch_first", [False, True])
@pytest.mark.parametrize(
    "targets, saved", [("all-linear", None), (["lm_head", "up_proj"], None), (["q_proj"], ["lm_head", "norm"])]
)
def test_lora(patch_first, targets, saved):
    peft, stock = pytest.importorskip("peft"), tiny_model("llama", DEVICE)

    def adapted(model):
        torch.manual_seed(1)
        return peft.get_peft_model(
            model, peft.LoraConfig(target_modules=targets, modules_to_save=saved, init_lora_weights=False)
        )

    patched = copy.deepcopy(stock)
    if patch_first:
        apogee.patch(patched)
    patched = adapted(patched)
    assert bool(apogee.patch(patched).applied) != patch_first or saved
    assert_alike(gradients(patched, BATCH), gradients(adapted(stock), BATCH))


def test_copies_pickles_and_saved_models(tmp_path):
    stock, patched, report = twins("llama", DEVICE)
    wanted, file = gradients(stock, BATCH), io.BytesIO()
    torch.save(patched, file)
    patched.save_pretrained(tmp_path)
    copies = [copy.deepcopy(patched), torch.load(io.BytesIO(file.getvalue()), weights_only=False)]
    torch.nn.init.zeros_(patched.model.norm.weight)
    for each in [*copies, transformers.AutoModelForCausalLM.from_pretrained(tmp_path).to(DEVICE).train()]:
        assert_alike(gradients(each, BATCH), wanted)
    assert apogee.unpatch(copies[1]) == report.applied


def test_compiling():
    stock, patched, _ = twins("llama", DEVICE, num_hidden_layers=1, use_cache=False)
    patched.compile(backend="aot_eager", fullgraph=True)
    assert_alike(gradients(patched, BATCH), gradients(stock, BATCH))


def test_a_model_on_the_meta_device():
    stock = tiny_model("llama", DEVICE)
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(stock.config)
        assert apogee.patch(model).applied == apogee.patch(copy.deepcopy(stock)).applied
    model.to_empty(device=DEVICE).load_state_dict(stock.state_dict())
    model.model.rotary_emb = stock.model.rotary_emb
    assert_alike(gradients(model, BATCH), gradients(stock, BATCH))


@pytest.mark.parametrize("patch_first", [False, True])
def test_accelerates_offloading(patch_first):
    accelerate, stock = pytest.importorskip("accelerate"), tiny_model().eval()
    patched = copy.deepcopy(stock)
    if patch_first:
        apogee.patch(patched)
    apogee.patch(accelerate.cpu_offload(patched, torch.device(DEVICE)))
    for _ in range(2):
        with torch.no_grad():
            torch.testing.assert_close(patched(**BATCH).logits.cpu(), stock(**batch()).logits, rtol=1e-4, atol=1e-4)
        apogee.unpatch(patched)


def parallel_gradients(way, patch_first):
    from torch.distributed.fsdp import fully_shard

    from support.ranks import rank_device

    device = rank_device()
    stock = tiny_model("llama", device)
    model, ranks = copy.deepcopy(stock), torch.distributed.get_world_size()
    if patch_first:
        apogee.patch(model)
    if way.startswith("ddp"):
        wrapper = torch.nn.parallel.DistributedDataParallel(model, find_unused_parameters=way == "ddp_unused")
    else:
        mesh = torch.distributed.device_mesh.init_device_mesh(device.type, (ranks,))
        for part in [*model.model.layers, *([model.lm_head] if way == "fsdp_head" else []), model]:
            wrapper = fully_shard(part, mesh=mesh)
    assert patch_first or len(apogee.patch(wrapper).applied) >= 9
    each = [gradients(stock, batch(device, rank)) for rank in range(ranks)]
    wanted = {name: sum(found[name] for found in each) / ranks for name in each[0]}
    wanted["loss"] = each[torch.distributed.get_rank()]["loss"]
    for _ in range(2):
        found = gradients(wrapper, batch(device, torch.distributed.get_rank()))
        whole = {name.replace("module.", ""): getattr(x, "full_tensor", x.clone)() for name, x in found.items()}
        assert_alike(whole, wanted)


def every_parallel_way():
    for way in ("ddp", "ddp_unused", "fsdp", "fsdp_head"):
        for patch_first in (False, True):
            parallel_gradients(way, patch_first)


def test_ddp_and_fsdp2():
    from support.ranks import run_on_ranks

    run_on_ranks(every_parallel_way, "nccl" if DEVICE == "cuda" else 2)


ROWS = [{name: values[0].tolist() for name, values in batch(seed=seed).items()} for seed in range(16)]


def trained(model, folder, kind=transformers.Trainer, arguments=transformers.TrainingArguments, rows=ROWS, **options):
    settings = dict(
        max_steps=3, per_device_train_batch_size=2, gradient_accumulation_steps=2, learning_rate=1e-2, logging_steps=1,
        report_to=[], save_strategy="no", disable_tqdm=True, bf16=False, use_cpu=DEVICE == "cpu",
    )  # fmt: skip
    trainer = kind(model, arguments(str(folder), **{**settings, **options}), train_dataset=rows, eval_dataset=rows)
    trainer.train()
    logs = [value for log in trainer.state.log_history if "loss" in log for value in (log["loss"], log["grad_norm"])]
    return [*logs, trainer.evaluate()["eval_loss"]]


@pytest.mark.parametrize(
    "options, tolerance", [({}, 1e-3), ({"label_smoothing_factor": 0.1}, 1e-3), ({"bf16": True}, 3e-2)]
)
def test_trainer(tmp_path, options, tolerance):
    stock, patched, _ = twins()
    assert trained(patched, tmp_path, **options) == pytest.approx(trained(stock, tmp_path, **options), rel=tolerance)


def test_trainer_under_mixed_precision_computes_no_logits(tmp_path, computed_logits):
    trained(twins()[1], tmp_path, bf16=True)
    assert not computed_logits


def test_the_recipe_for_trainer_clips_once_and_logs_the_true_norm(tmp_path):
    page = (Path(__file__).parents[1] / "docs" / "patching.md").read_text("utf-8")
    recipe = {}
    exec(next(block for block in page.split("```python\n") if "class OnePassTrainer" in block).split("```")[0], recipe)
    stock, patched, _ = twins()
    options = dict(max_grad_norm=0.25, weight_decay=0.1)
    wanted = trained(stock, tmp_path, **options)
    assert min(wanted[1::2]) > 0.5
    assert trained(patched, tmp_path, recipe["OnePassTrainer"], **options) == pytest.approx(wanted, rel=1e-3)


def test_trls_trainer(tmp_path):
    trl, datasets, tokenizers = map(pytest.importorskip, ("trl", "datasets", "tokenizers"))
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({str(token): token for token in range(101)}, "3"))
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="0", eos_token="2")
    rows = datasets.Dataset.from_list([{"input_ids": row["input_ids"]} for row in ROWS])

    def kind(model, arguments, **data):
        return trl.SFTTrainer(model, arguments, processing_class=tokenizer, **data)

    stock, patched, _ = twins()
    logs = [trained(each, tmp_path, kind, trl.SFTConfig, rows) for each in (patched, stock)]
    assert logs[0] == pytest.approx(logs[1], rel=1e-3)
