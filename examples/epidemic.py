"""An SIR epidemic, solved by Runge-Kutta steps inside the model, and fitted to simulated case counts."""

import numpy as np

import fastelbo as fe
from fastelbo import distributions as dist

POPULATION = 10_000


def compute_daily_infections(contact, recovery, initial_fraction, days):
    def compute_derivative(state):
        susceptible, infected = state
        infections = contact * susceptible * infected
        return np.stack([-infections, infections - recovery * infected])

    def advance_day(state, _):
        k1 = compute_derivative(state)
        k2 = compute_derivative(state + k1 / 2)
        k3 = compute_derivative(state + k2 / 2)
        change = (k1 + 2 * k2 + 2 * k3 + compute_derivative(state + k3)) / 6
        return state + change, -change[0]

    return (
        POPULATION * fe.scan(advance_day, np.stack([1 - initial_fraction, initial_fraction]), length=days)[1]
    )


def sir(cases):
    contact = fe.sample("contact", dist.LogNormal(-1, 0.5))
    recovery = fe.sample("recovery", dist.LogNormal(-2, 0.5))
    initial_fraction = fe.sample("initial_fraction", dist.Beta(1, 500))
    concentration = fe.sample("concentration", dist.Gamma(2, 0.1))
    fe.deterministic("R0", contact / recovery)
    expected = compute_daily_infections(contact, recovery, initial_fraction, len(cases))
    fe.sample("cases", dist.NegativeBinomial2(expected, concentration), obs=cases)


cases = dist.NegativeBinomial2(compute_daily_infections(0.4, 0.16, 0.002, 70), 20).sample(seed=0)
print("Simulated with contact 0.4, recovery 0.16 and R0 2.5.")
print(fe.fit(fe.Model(sir, cases), seed=0).summary())
