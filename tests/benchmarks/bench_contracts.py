"""How many real models a learned contract accepts, and how many it refuses once they are damaged.

Each contract is learned from one tiny checkpoint of the model's type, and has seen none of the models that it judges.
Those are published models, of which only the headers are fetched, and models that transformers saves for random
configs. Each is damaged in three ways, which weigh the same: one axis of a random tensor is one longer, a random
tensor is gone, and the config has one layer more. Known buffers are not damaged.
Needs the extras `transformers` and `hub`.
"""

import argparse
import copy
import random
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

from pytest_ckptguard.checkpoints.builders.configs import LAYER_COUNTS, changed, flattened, is_size, keys_of
from pytest_ckptguard.checkpoints.builders.samples import read_samples
from pytest_ckptguard.checkpoints.model.tensor_names import is_buffer
from pytest_ckptguard.checkpoints.snapshots import read_snapshot, take_snapshot
from pytest_ckptguard.errors import CheckpointError
from pytest_ckptguard.formats.from_transformers import save_tiny_model
from pytest_ckptguard.learn.family import Learner
from pytest_ckptguard.validator import MalformedCheckpoint, validate
from pytest_ckptguard.validator.contract import as_contract, check_contract

PUBLISHED = """
    distilbert/distilgpt2 openai-community/gpt2 google-t5/t5-small google/flan-t5-small google-bert/bert-base-uncased
    sentence-transformers/all-MiniLM-L6-v2 sentence-transformers/all-mpnet-base-v2 dslim/bert-base-NER
    distilbert/distilbert-base-uncased FacebookAI/roberta-base FacebookAI/xlm-roberta-base facebook/bart-large-cnn
    openai/whisper-tiny facebook/dinov2-small google/vit-base-patch16-224 HuggingFaceTB/SmolLM2-135M-Instruct
    facebook/wav2vec2-base-960h
"""
UNSEEN = "llama gpt2 bert t5 vit dinov2 gpt_neox falcon opt mixtral qwen3_moe deepseek_v2 mamba"
DAMAGES = ("wrong shape", "missing tensor", "layer too many")
TENSORS_TRIED = 20


class Contracts(dict):
    """The contract of each model type, learned when it is first needed."""

    def __init__(self, scratch):
        super().__init__()
        self.scratch, self.learner, self.seconds = scratch, Learner(), 0.0

    def __missing__(self, model_type):
        save_tiny_model(self.scratch / model_type, model_type, {})
        start = time.process_time()
        self[model_type] = as_contract(self.learner.learn(read_samples(self.scratch / model_type, "tiny")[1]).document)
        self.seconds += time.process_time() - start
        return self[model_type]


def published_models(names, scratch):
    for name in names:
        file = scratch / f"{name.replace('/', '--')}.json"
        if not file.exists():
            file.write_text(take_snapshot(f"hf://{name}").text, "utf-8")
        yield name, read_snapshot(file).info()


def unseen_models(model_types, count, scratch, rng):
    """Other sizes, and other flags, for which transformers can make a model."""
    for model_type in model_types:
        save_tiny_model(scratch / model_type, model_type, {})
        tiny = validate(scratch / model_type).configs["config.json"]
        made = 0
        for attempt in range(10 * count):
            overrides = {key: rng.random() < 0.5 for key, value in tiny.items() if type(value) is bool}
            for key, value in tiny.items():
                if is_size(value) and value < 200 and "token" not in key and rng.random() < 0.5:
                    overrides[key] = rng.choice([value * 2, value * 3, value + 1, value + 8])
            overrides = {key: value for key, value in overrides.items() if rng.random() < 0.9**attempt or not attempt}
            folder = scratch / f"{model_type}-{attempt}"
            try:
                save_tiny_model(folder, model_type, overrides)
            except CheckpointError:
                continue
            info = validate(folder)
            if can_run(info.configs["config.json"]):
                yield f"{model_type} {overrides}", info
                made += 1
            if made == count:
                break


def can_run(config):
    """transformers also saves models that would fail at their first token."""
    experts = config.get("num_local_experts") or config.get("num_experts") or config.get("n_routed_experts")
    heads, groups = config.get("num_attention_heads"), config.get("num_key_value_heads")
    return not (heads and groups and heads % groups) and not (
        experts and (config.get("num_experts_per_tok") or 0) > experts
    )


def damaged(info, rng):
    """Copies of what was read from a model, each with one fault: (kind, target, copy)."""
    tensors = info.tensors
    names = [name for name, tensor in tensors.items() if tensor.shape and not is_buffer(name, len(tensor.shape))]

    def with_tensors(others):
        result = copy.copy(info)
        weights = copy.copy(next(iter(info.weights.values())))
        weights.tensors = others
        result.weights = {weights.file: weights}
        return result

    for name in rng.choices(names, k=TENSORS_TRIED):
        shape = list(tensors[name].shape)
        shape[rng.randrange(len(shape))] += 1
        yield DAMAGES[0], name, with_tensors({**tensors, name: tensors[name]._replace(shape=tuple(shape))})
    for name in rng.choices(names, k=TENSORS_TRIED):
        yield DAMAGES[1], name, with_tensors({other: tensors[other] for other in tensors if other != name})
    flat = flattened(info.configs["config.json"])
    counts = [key for key in keys_of(flat, *LAYER_COUNTS) if is_size(flat[key])]
    # Beside the counts of an encoder and a decoder, a count of all layers is a leftover that nothing reads.
    for key in [key for key in counts if key != "num_hidden_layers" or "encoder_layers" not in flat]:
        result = copy.copy(info)
        result.configs = {"config.json": changed(info.configs["config.json"], {key: flat[key] + 1})}
        yield DAMAGES[2], key, result


def refusal(info, contract):
    info.unchecked = []
    try:
        check_contract(info, contract)
    except MalformedCheckpoint as error:
        return str(error)
    return None


def measure(title, models, contracts, rng, verbose):
    """Print the figures, and return how many valid models were refused."""
    tried, refused, total, wrongly_refused = Counter(), Counter(), 0, 0
    for name, info in models:
        contract = contracts[info.configs["config.json"]["model_type"]]
        total += 1
        message = refusal(info, contract)
        if message:
            wrongly_refused += 1
            print(f"REFUSED {name}: {message}")
            continue
        missed = set()
        for kind, target, copy_with_fault in damaged(info, rng):
            tried[kind] += 1
            if refusal(copy_with_fault, contract):
                refused[kind] += 1
            else:
                missed.add(f"{kind}: {target}")
        if verbose and missed:
            print(f"{name.split()[0]} passed with {len(missed)} faults, such as {sorted(missed)[:3]}")
    print(f"\n{title}: {total - wrongly_refused} of {total} accepted")
    for kind in tried:
        print(f"  {kind:16}{refused[kind]:5} of {tried[kind]:4} refused")
    if tried:
        print(f"  mean of the kinds: {sum(refused[kind] / tried[kind] for kind in tried) / len(tried):.1%}\n")
    return wrongly_refused


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--published", nargs="*", default=PUBLISHED.split(), metavar="ORG/NAME")
    parser.add_argument("--unseen", nargs="*", default=UNSEEN.split(), metavar="MODEL_TYPE")
    parser.add_argument("--configs", type=int, default=5, help="random configs for each model type")
    parser.add_argument("--snapshots", type=Path, help="a folder that keeps the fetched headers between runs")
    parser.add_argument("-v", "--verbose", action="store_true", help="name the faults that passed")
    options = parser.parse_args()
    rng = random.Random(1)
    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder)
        contracts = Contracts(scratch)
        published = published_models(options.published, options.snapshots or scratch)
        wrong = measure("Published models", published, contracts, rng, options.verbose)
        unseen = unseen_models(options.unseen, options.configs, scratch, rng)
        wrong += measure("Unseen configs", unseen, contracts, rng, options.verbose)
    print(f"Learning {len(contracts)} contracts took {contracts.seconds:.0f} s of CPU time.")
    return int(wrong > 0)


if __name__ == "__main__":
    sys.exit(main())
