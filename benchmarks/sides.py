"""One side of a comparison: a training run in a process of its own, which steps when asked."""

import multiprocessing
import resource

from agentsdk import load_config, read_rollouts
from agentsdk_trainers import train


class Side:
    """`with` ends the process, which has then saved neither a checkpoint nor a model."""

    def __init__(self, name, run, *arguments):
        self.name, self.lines = name, []
        context = multiprocessing.get_context("spawn")
        self._pipe, self._far_end = context.Pipe()
        self._process = context.Process(target=_serve, args=(self._far_end, run, arguments))

    def __enter__(self):
        return self

    def __exit__(self, *error):
        if self._process.pid:
            self._process.kill()
            self._process.join()

    def step(self):
        """Take one step, and give its line. The first also loads the model, untimed."""
        if self._process.pid:
            self._pipe.send("step")
        else:
            self._process.start()
            self._far_end.close()
        try:
            return self._pipe.recv()
        except EOFError:
            raise SystemExit(f"{self.name} died: see above, or it ran out of memory.") from None


def _serve(pipe, run, arguments):
    def report(line):
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
        pipe.send(line | {"peak_bytes": peak})
        pipe.recv()

    run(report, *arguments)


# Both add the tokens that went through the model's body and its output layer in each phase.
def run_ours(report, mapping):
    config = load_config(mapping)

    def on_metrics(line):
        rollouts = [r for r in read_rollouts(config.out) if r.step == line["step"]]
        samples = [sample for rollout in rollouts for sample in rollout.samples]
        generated = sum(len(sample.logprobs) for sample in samples)
        trained = [sample for sample in samples if sample.advantage]
        shared = config.trainer.share_prefixes
        scored = count_distinct(trained)[1] if shared else sum(len(s.logprobs) for s in trained)
        work = {"sample": count_distinct(samples), "train": (line["train/tokens_run"], scored)}
        report(line | {"generated": generated, "work": work})

    train(config, on_metrics=on_metrics)


def run_trl(report, mapping, *settings):
    from benchmarks.trl_side import train_with_trl

    def on_metrics(line):
        work = (line["train/tokens"], line["generated"])
        report(line | {"train/samples_skipped": 0, "work": {"sample": work, "train": work}})

    train_with_trl(load_config(mapping), on_metrics, *settings)


def count_distinct(samples):
    """How many distinct prefixes the samples have, and from how many of them a token was drawn."""
    nodes, drawn_from = {}, set()
    for sample in samples:
        node = None
        for token, sampled in zip(sample.token_ids, sample.loss_mask, strict=True):
            if sampled:
                drawn_from.add(node)
            node = nodes.setdefault((node, token), len(nodes))
    return len(nodes), len(drawn_from)
