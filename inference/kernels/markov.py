"""Forward and backward passes over chains of categoricals. Arrays have shape (n_chains, n_steps, K, K)."""

import numpy as np

from zipfact.inference.kernels.jit import compiled
from zipfact.models.core.namespace import Array


@compiled
def transitions(scores: Array) -> Array:
    """From the log weight of each pair of successive states, P(state | the one before, and all the weights)."""
    chances = np.empty_like(scores)
    for chain in range(scores.shape[0]):
        ahead = np.zeros(scores.shape[2])
        for step in range(scores.shape[1] - 1, -1, -1):
            behind = np.empty_like(ahead)
            for state in range(len(ahead)):
                row = scores[chain, step, state] + ahead
                weights = np.exp(row - row.max())
                chances[chain, step, state] = weights / weights.sum()
                behind[state] = row.max() + np.log(weights.sum())
            ahead = behind - behind.max()
    return chances


@compiled
def pairs(transitions: Array) -> Array:
    """The joint probability of each pair of successive states. Before its first step a chain is in state 0."""
    joint = np.zeros_like(transitions)
    for chain in range(transitions.shape[0]):
        joint[chain, 0, 0] = transitions[chain, 0, 0]
        for step in range(1, transitions.shape[1]):
            for state in range(transitions.shape[2]):
                joint[chain, step, state] = joint[chain, step - 1, :, state].sum() * transitions[chain, step, state]
    return joint


@compiled
def path(transitions: Array, uniforms: Array) -> Array:
    """A draw of the states, shape (n_chains, n_steps), given as many uniform numbers."""
    states = np.empty_like(uniforms)
    for chain in range(transitions.shape[0]):
        state = 0
        for step in range(transitions.shape[1]):
            row, left, state = transitions[chain, step, state], uniforms[chain, step], 0
            while state < len(row) - 1 and left >= row[state]:
                left -= row[state]
                state += 1
            states[chain, step] = state
    return states
