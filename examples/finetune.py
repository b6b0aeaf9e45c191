"""An ordinary Hugging Face fine-tune, with nothing of rankscope's in it. It runs on a CPU.

pip install transformers accelerate
rankscope exec python examples/finetune.py
rankscope exec torchrun --standalone --nproc-per-node 2 examples/finetune.py
"""

import itertools
import tempfile

import torch
from transformers import (
    AutoModelForSequenceClassification,
    AutoTokenizer,
    DataCollatorWithPadding,
    Trainer,
    TrainingArguments,
    set_seed,
)

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
THINGS = ["film", "meal", "hotel", "book", "concert", "journey", "lesson", "garden"]
OPINIONS = [
    ["dull", "awful", "a waste of time", "disappointing", "dreadful", "a mess"],
    ["great", "lovely", "worth every minute", "delightful", "superb", "a joy"],
]


def main() -> None:
    set_seed(0)
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    samples = [
        {**tokenizer(f"The {thing} was {opinion}."), "label": label}
        for label, opinions in enumerate(OPINIONS)
        for thing, opinion in itertools.product(THINGS, opinions)
    ]
    training, held_out = torch.utils.data.random_split(samples, [80, 16])
    with tempfile.TemporaryDirectory() as folder:
        arguments = TrainingArguments(
            folder,
            max_steps=30,
            learning_rate=2e-4,
            logging_steps=5,
            eval_strategy="steps",
            eval_steps=15,
            save_steps=30,
            use_cpu=not torch.cuda.is_available(),
            report_to="none",
        )
        Trainer(
            AutoModelForSequenceClassification.from_pretrained(MODEL, num_labels=2),
            arguments,
            DataCollatorWithPadding(tokenizer),
            training,
            held_out,
        ).train()


if __name__ == "__main__":
    main()
