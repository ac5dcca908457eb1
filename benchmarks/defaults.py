"""The default stack on a fixed hold-out, beside tuned peers: the tables of docs/studies.md.

    python benchmarks/defaults.py DATA HELD_OUT [--items FILE] [--tags FILE] [--friends FILE] [--peers als ease]

A peer has its settings chosen on a split of the training part. With --members each one's
weight is set to 0 in turn, with the others' left as they are, to show what it adds.
"""

import argparse
import time
from dataclasses import replace

import zipfact as zf
from zipfact.comparisons.evaluation.evaluating import evaluate_on
from zipfact.comparisons.evaluation.lists import Recommender, score
from zipfact.comparisons.evaluation.tasks import make_task


def without(fit, member):
    mixes = [mix._replace(weights={k: w for k, w in mix.weights.items() if k != member}) for mix in fit.affinity.mixes]
    return replace(fit, affinity=replace(fit.affinity, mixes=tuple(mixes)))


def with_error(differences):
    return f"{differences.mean():+.4f} ± {differences.sem():.4f}"


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data")
    parser.add_argument("held_out")
    for side in ("items", "tags", "friends"):
        parser.add_argument(f"--{side}")
    parser.add_argument("--peers", nargs="*", default=[])
    parser.add_argument("--members", action="store_true", help="also leave each out in turn")
    parser.add_argument("--peers-only", action="store_true")
    parser.add_argument("-o", "--output", help="save the stack")
    arguments = parser.parse_args()
    counts = zf.read(arguments.data, items=arguments.items, tags=arguments.tags, friends=arguments.friends)
    task = make_task(counts, held_out=arguments.held_out)
    for peer in arguments.peers:
        began = time.perf_counter()
        found = evaluate_on(task, {peer: peer})
        seconds = (
            f"{found.table['seconds'][peer]:.0f} s, or {time.perf_counter() - began:.0f} s with tuning and scoring"
        )
        print(f"{peer}: {found.table['ndcg'][peer]:.4f} in {seconds}; {found.settings[peer]}", flush=True)
    if arguments.peers_only:
        return
    found = evaluate_on(task, {"stack": zf.models.Stack()})
    fit, ndcg = found.fits["stack"], found.per_user["stack"]["ndcg"]
    if arguments.output:
        fit.save(arguments.output)
    gain = with_error(ndcg - found.per_user[found.reference]["ndcg"])
    print(f"stack: {ndcg.mean():.4f} in {fit.seconds:.0f} s; {fit.report['chosen']}")
    print(f"  against {found.reference}'s {found.table['ndcg'][found.reference]:.4f}: {gain}")
    for member, share in fit.report["validation"]["trips" if task.split == "trips" else "home"]["weights"].items():
        adds = ""
        if arguments.members and share and member != "popularity":
            adds = f", adds {with_error(ndcg - score(Recommender.of(without(fit, member)), task).per_user['ndcg'])}"
        print(f"  {member}: {share:.0%}{adds}", flush=True)


if __name__ == "__main__":
    main()
