"""Survival from recapture histories: the Cormack-Jolly-Seber model, on simulated animals."""

import numpy as np

import fastelbo as fe
from fastelbo import distributions as dist


def cormack_jolly_seber(seen):
    """Every animal is marked on the first occasion; `seen` has a column for each later one."""
    occasions = seen.shape[1]
    detection = fe.sample("detection", dist.Beta(1, 1))
    with fe.plate("interval", occasions):
        survival = fe.sample("survival", dist.Beta(1, 1))

    def step_back(never_again, survives):
        never_again = 1 - survives + survives * (1 - detection) * never_again
        return never_again, never_again

    _, never_again = fe.scan(step_back, 1.0, survival, reverse=True)
    last = (seen * np.arange(1, occasions + 1)).max(axis=1)
    known_alive = np.arange(occasions) < last[:, None]
    fe.factor("survived", np.where(known_alive, np.log(survival), 0))
    fe.sample("seen", dist.Bernoulli(detection).mask(known_alive), obs=seen)
    fe.factor("lost", np.log(np.append(never_again, 1.0))[last])


rng = np.random.default_rng(0)
alive = np.cumprod(rng.random((2000, 6)) < 0.8, axis=1)
seen = alive * (rng.random(alive.shape) < 0.5)
print("Simulated with survival 0.8 and detection 0.5.")
print(fe.fit(fe.Model(cormack_jolly_seber, seen), seed=0).summary())
