"""The analysis of a finite chain, as a job."""

from typing import Unpack

from tallgrass.data.read import Data
from tallgrass.engine.operation import operation
from tallgrass.engine.plan import Cost, JobOptions, Plan
from tallgrass.hashes import hash_json
from tallgrass.markov.analysis import ChainAnalysis, analyse
from tallgrass.markov.chain import MarkovChain, check_distance


@operation
def analyse_chain(
    P: Data, eps: float = 0.25, *, graph: bool = False, **job: Unpack[JobOptions]
) -> Plan[ChainAnalysis]:
    """Analyse a Markov chain: its classes, stationary distributions, times and conductance.

    Args:
        P: The transition matrix, whose rows sum to 1.
        eps: The L1 distance at which the average distribution has mixed.
        graph: Take P as the edges of a graph, and analyse the random walk on it.
    """
    check_distance(eps)
    chain = P if isinstance(P, MarkovChain) else MarkovChain.random_walk(P) if graph else MarkovChain(P)
    return Plan(
        lambda run: analyse(chain, eps),
        cost=lambda: Cost((0, 0), held=200 * chain._moves.nnz + 250 * min(len(chain.states), 1000) ** 2),
        arguments={"chain": chain, "states": hash_json(list(map(str, chain.states.tolist())))},
    )
