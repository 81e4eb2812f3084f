"""A loader that is not ours: any exception of transformers, or any key that it reports, is a refusal."""

PROBLEMS = ("missing_keys", "unexpected_keys", "mismatched_keys", "error_msgs")


def load_strictly(path):
    import transformers

    config = transformers.AutoConfig.from_pretrained(path)
    model_class = getattr(transformers, config.architectures[0])
    model, report = model_class.from_pretrained(path, config=config, output_loading_info=True)
    if problems := {kind: report[kind] for kind in PROBLEMS if report[kind]}:
        raise ValueError(problems)
    return {name: tensor.float().numpy().tobytes() for name, tensor in model.state_dict().items()}
