"""A trainer publishes distilgpt2 after each step, and a second process follows it exactly.

python examples/weight_sync.py [FOLDER or URL]

The trainer keeps float32 weights and publishes them as bfloat16, as in reinforcement learning.
"""

import hashlib
import multiprocessing
import sys
import tempfile

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from gradwire.sync import Publisher, Subscriber

NAME, STEPS = "distilbert/distilgpt2", 3
TEXT = "After each step the trainer sends only the weights that have changed, and nothing is lost."


def logits_digest(model, tokens):
    with torch.inference_mode():
        logits = model(torch.tensor(tokens)).logits
    return hashlib.sha256(logits.view(torch.int16).numpy().tobytes()).hexdigest()


def follow(url, results):
    # It starts from random weights, so all that it knows comes through the store.
    config = AutoConfig.from_pretrained(NAME)
    model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    subscriber = Subscriber(url, model.state_dict())
    while True:
        revision = subscriber.update(timeout=None)
        results.send((revision, logits_digest(model, subscriber.metadata["tokens"])))


def train(url):
    model = AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32)
    served = AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.bfloat16).eval()
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-6)
    tokens = AutoTokenizer.from_pretrained(NAME)([TEXT]).input_ids
    publisher = Publisher(url)

    context = multiprocessing.get_context("spawn")
    results, theirs = context.Pipe(duplex=False)
    context.Process(target=follow, args=(url, theirs), daemon=True).start()
    theirs.close()

    for step in range(STEPS + 1):
        if step:
            batch = torch.tensor(tokens)
            model(batch, labels=batch).loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            served.load_state_dict(model.state_dict())
        revision = publisher.publish(served.state_dict(), {"step": step, "tokens": tokens})

        # A trainer need not wait. This one does, to compare the two processes' logits.
        while (result := results.recv())[0] != revision:
            pass
        if result[1] != logits_digest(served, tokens):
            sys.exit(f"revision {revision}: the logits differ")
        last = publisher.last
        kind, size = (
            ("patch", last.patch_size) if last.patch_size else ("snapshot", last.snapshot_size)
        )
        print(f"revision {revision}: a {kind} of {size:,} bytes, identical logits {result[1][:12]}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        train(sys.argv[1] if sys.argv[1:] else folder)
