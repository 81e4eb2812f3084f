"""Checkpoints of training code. A strict loader has no gap, and a lax one has the right ones."""

import numpy as np
import pytest
from part_runs import PartRun, arrays, read_json, read_weights, write_files

torch = pytest.importorskip("torch")
pytest.importorskip("safetensors")

from strict_checks import read_document, read_tensors, require_fit, require_sizes  # noqa: E402


def network(width=5):
    return torch.nn.Sequential(torch.nn.Linear(3, width), torch.nn.Linear(width, 7))


def test_params_json_with_consolidated_weights(tmp_path):
    def weights_of(params):
        shapes = {"tok_embeddings.weight": (params["vocab_size"], params["dim"])}
        for layer in range(params["n_layers"]):
            shapes[f"layers.{layer}.attention.wq.weight"] = (params["n_heads"] * params["head_dim"], params["dim"])
            shapes[f"layers.{layer}.feed_forward.w1.weight"] = (params["hidden_dim"], params["dim"])
        return arrays(**shapes)

    def load_strictly(path):
        params = read_document(path / "params.json")
        require_sizes(params, *params)
        require_fit(read_tensors(path / "consolidated.safetensors"), params, weights_of)

    params = {"dim": 6, "n_layers": 2, "head_dim": 4, "hidden_dim": 10, "n_heads": 2, "vocab_size": 13}
    folder = write_files(tmp_path / "model", {"params.json": params, "consolidated.safetensors": weights_of(params)})
    assert PartRun(folder, load_strictly).gaps() == set()
    lax = PartRun(
        folder, lambda path: (read_json(path / "params.json"), read_weights(path / "consolidated.safetensors"))
    )
    assert lax.gaps("config/plus-one:*") == {f"config/plus-one:params.json::{key}" for key in params}


@pytest.mark.parametrize("keys", [["ema"], ["model"], ["model", "upscaler"]], ids="+".join)
def test_several_state_dicts_in_one_file(tmp_path, keys):
    widths = {"model": 5, "ema": 5, "upscaler": 9}
    file = tmp_path / "gan.pt"
    torch.save({key: network(width).state_dict() for key, width in widths.items()}, file)

    def load_strictly(path):
        saved = read_tensors(path)
        for key in keys:
            require_fit(saved[key], widths[key], lambda width: network(width).state_dict())
        return [saved[key] for key in keys]

    def load_laxly(path):
        saved = torch.load(path)
        for key in keys:
            network(widths[key]).load_state_dict(saved[key], strict=False)

    strict = PartRun(file, load_strictly)
    assert set(strict.reasons) == {f"gan.pt::{key}" for key in widths.keys() - keys}
    assert strict.gaps() == set()
    assert PartRun(file, load_laxly).gaps("tensor-missing/*1.bias") == {
        f"tensor-missing/tensor:gan.pt::{key}::1.bias" if len(keys) > 1 else "tensor-missing/tensor:1.bias"
        for key in keys
    }


@pytest.mark.filterwarnings("ignore")
def test_a_lightning_checkpoint(tmp_path):
    lightning = pytest.importorskip("lightning")

    class Module(lightning.LightningModule):
        def __init__(self, width, batch_size=7):
            super().__init__()
            self.save_hyperparameters()
            self.net = network(width)

        def training_step(self, batch):
            return self.net(batch).sum()

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters())

    def load_strictly(path):
        saved = read_tensors(path)
        require_sizes(saved["hyper_parameters"], "width")
        require_fit(saved["state_dict"], saved["hyper_parameters"], lambda config: Module(**config).state_dict())
        return Module.load_from_checkpoint(path).state_dict()

    def resume(path):
        Module.load_from_checkpoint(path).configure_optimizers().load_state_dict(
            torch.load(path)["optimizer_states"][0]
        )

    file = tmp_path / "last.ckpt"
    trainer = lightning.Trainer(
        accelerator="cpu", max_steps=1, logger=False, enable_checkpointing=False, enable_progress_bar=False
    )
    trainer.fit(Module(5), torch.utils.data.DataLoader(torch.ones(2, 3)))
    trainer.save_checkpoint(file)
    strict = PartRun(file, load_strictly)
    assert set(strict.reasons) == {"last.ckpt::optimizer_states.0"}
    assert [case.id for case in strict.cases("config/plus-one*")] == ["config/plus-one:width"]
    assert strict.gaps() == set()
    assert len(PartRun(file, resume).gaps("training-state/moment-shape:last.ckpt::optimizer_states.0::*")) == 2


@pytest.mark.filterwarnings("ignore")  # a failed restore leaves tasks behind
def test_an_orbax_folder_of_several_steps(tmp_path):
    orbax = pytest.importorskip("orbax.checkpoint")
    folder, checkpointer = tmp_path / "run", orbax.StandardCheckpointer()
    with orbax.CheckpointManager(folder) as manager:
        for step in (1, 2):
            manager.save(step, args=orbax.args.StandardSave(arrays(step, kernel=(40, 50), bias=50)))

    def load(path):
        newest = max(path.iterdir(), key=lambda step: step.name)
        return checkpointer.restore(newest / "default")

    def load_or_start_anew(path):
        try:
            return load(path)
        except Exception:
            return {"kernel": np.zeros((40, 50))}

    strict = PartRun(folder, load)
    assert set(strict.parts) >= {"2/default/_METADATA", "2/default/manifest.ocdbt"}
    assert all(name.startswith("2/") for name in strict.parts)
    assert strict.gaps() == set()
    assert PartRun(folder, load_or_start_anew).gaps("file/empty:*") == {f"file/empty:{name}" for name in strict.parts}
