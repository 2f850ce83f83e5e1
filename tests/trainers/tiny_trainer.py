"""A Trainer for a tiny language model, whose epoch has 10 batches in 3 updates."""

import torch
import transformers


def tiny_model():
    transformers.set_seed(0)
    config = transformers.GPT2Config(
        n_layer=1, n_head=1, n_embd=8, vocab_size=16, bos_token_id=0, eos_token_id=0
    )
    return transformers.GPT2LMHeadModel(config)


def tiny_data(samples=10):
    tokens = torch.randint(16, (samples, 4), generator=torch.Generator().manual_seed(0))
    return [{"input_ids": ids, "labels": ids} for ids in tokens]


def tiny_arguments(folder, kind=transformers.TrainingArguments, **changes):
    arguments = {
        "learning_rate": 2**-7,
        "num_train_epochs": 3,
        "per_device_train_batch_size": 1,
        "gradient_accumulation_steps": 4,
        "logging_steps": 1,
        "save_steps": 4,
        "use_cpu": True,
        "report_to": [],
        "disable_tqdm": True,
    }
    return kind(str(folder), **arguments | changes)


def tiny_trainer(folder, kind=transformers.Trainer, options=(), **changes):
    parts = {"model": tiny_model(), "train_dataset": tiny_data(), **dict(options)}
    return kind(args=tiny_arguments(folder, **changes), **parts)
