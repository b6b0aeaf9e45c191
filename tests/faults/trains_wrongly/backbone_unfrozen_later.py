"""The backbone is frozen when DDP wraps the model, and is unfrozen after a warm-up of the head."""

import small_job as job

CASE = {
    "ranks": 2,
    "kind": "replica_divergence",
    "says": [r"0\.weight", "frozen"],
    "source": "https://github.com/huggingface/transformers/issues/416",
}

job.start()
network = job.network()
network[0].requires_grad_(False)
model, optimizer = job.build(network)
job.train(model, optimizer, 40)
network[0].requires_grad_(True)
job.train(model, optimizer, 60)
job.finish()
