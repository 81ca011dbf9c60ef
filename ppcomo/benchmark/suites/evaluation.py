"""Evaluation: images a second, and peak memory"""

from ppcomo.benchmark.networks import compare
from ppcomo.benchmark.timing import Request


def run(request: Request) -> str:
    return compare(request, training=False)
