"""The peers' side of `benchmarks.stochastic_speed`. It needs only the peer, and prints JSON."""

import json
import sys

import numpy as np

from benchmarks.timing import measure_min_seconds

BATCH, LOGISTIC_BATCH = 128, 512
VAES = {"64-64-8": (1797, 64, 64, 8), "784-400-20": (10_000, 784, 400, 20)}  # rows, pixels, hidden, latents
BUDGET = 0.5  # seconds for each figure


def simulate_images(rows, pixels):
    """A step's cost does not depend on the pixels' values."""
    return (np.random.default_rng(0).random((rows, pixels)) < 0.3).astype(float)


def simulate_logistic_data(rows, columns=50):
    rng = np.random.default_rng(0)
    X = rng.standard_normal((rows, columns))
    return X, (rng.logistic(size=rows) < X @ rng.standard_normal(columns) / columns**0.5).astype(float)


def _time_numpyro_step(model, guide, data, size, steps, own_rows=False):
    """Seconds for one step, within a compiled loop. The rows come shuffled for free, unless `own_rows`."""
    import jax
    import numpyro

    data = tuple(map(jax.numpy.asarray, data))
    rng = np.random.default_rng(0)
    batches = jax.numpy.asarray(rng.integers(len(data[0]), size=(steps, size)))
    svi = numpyro.infer.SVI(model, guide, numpyro.optim.Adam(1e-3), numpyro.infer.Trace_ELBO())
    state = svi.init(jax.random.key(0), None if own_rows else batches[0], *data)

    @jax.jit
    def scan_batches(state, batches, data):
        def run_step(state, rows):
            return svi.update(state, None if own_rows else rows, *data)

        return jax.lax.scan(run_step, state, batches)[0]

    def run_steps(count):
        nonlocal state
        for _ in range(count):
            state = jax.block_until_ready(scan_batches(state, batches, data))

    return measure_min_seconds(run_steps, BUDGET) / steps


def time_numpyro(dtype):
    import jax

    jax.config.update("jax_enable_x64", dtype == "float64")
    import jax.numpy as jnp
    import numpyro
    from numpyro import distributions as dist

    numpyro.enable_validation(False)

    def apply_dense_layers(name, x, sizes):
        for k, size in enumerate(sizes):
            first = np.random.default_rng(k).standard_normal((x.shape[-1], size)) / x.shape[-1] ** 0.5
            x = (jax.nn.softplus(x) if k else x) @ numpyro.param(f"{name}.{k}.weight", jnp.asarray(first))
            x += numpyro.param(f"{name}.{k}.bias", jnp.zeros(size))
        return x

    def time_vae(rows, pixels, hidden, latents):
        def model(batch, x):
            with numpyro.plate("image", BATCH), numpyro.handlers.scale(scale=rows / BATCH):
                z = numpyro.sample("z", dist.Normal(jnp.zeros(latents), 1).to_event(1))
                logits = apply_dense_layers("decoder", z, [hidden, pixels])
                numpyro.sample("x", dist.Bernoulli(logits=logits).to_event(1), obs=x[batch])

        def guide(batch, x):
            code = apply_dense_layers("encoder", x[batch], [hidden, 2 * latents])
            with numpyro.plate("image", BATCH), numpyro.handlers.scale(scale=rows / BATCH):
                numpyro.sample("z", dist.Normal(code[:, :latents], jnp.exp(code[:, latents:])).to_event(1))

        return _time_numpyro_step(
            model, guide, [simulate_images(rows, pixels)], BATCH, 100 if pixels < 100 else 10
        )

    def logistic(batch, X, y):
        alpha = numpyro.sample("alpha", dist.Normal(0, 10))
        beta = numpyro.sample("beta", dist.Normal(jnp.zeros(X.shape[1]), 10).to_event(1))
        size, scale = (len(y), 1) if batch is None else (len(batch), len(y) / len(batch))
        with numpyro.plate("row", size, LOGISTIC_BATCH) as own, numpyro.handlers.scale(scale=scale):
            rows = own if batch is None else batch
            numpyro.sample("y", dist.Bernoulli(logits=alpha + X[rows] @ beta), obs=y[rows])

    times = {name: time_vae(*sizes) for name, sizes in VAES.items()}
    for name, own_rows in ("plate", True), ("shuffled", False):
        guide = numpyro.infer.autoguide.AutoNormal(logistic)
        times[name] = _time_numpyro_step(
            logistic, guide, simulate_logistic_data(100_000), LOGISTIC_BATCH, 400, own_rows
        )
    return times


def time_torch(dtype):
    """Eager PyTorch with fused Adam and a hand-written loss, at its better number of threads."""
    import torch
    from torch import nn

    torch.set_default_dtype(getattr(torch, dtype))
    thread_counts = {1, torch.get_num_threads()}

    def time_vae(rows, pixels, hidden, latents):
        data = torch.tensor(simulate_images(rows, pixels), dtype=torch.get_default_dtype())
        encoder = nn.Sequential(nn.Linear(pixels, hidden), nn.Softplus(), nn.Linear(hidden, 2 * latents))
        decoder = nn.Sequential(nn.Linear(latents, hidden), nn.Softplus(), nn.Linear(hidden, pixels))
        adam = torch.optim.Adam([*encoder.parameters(), *decoder.parameters()], fused=True)

        def run_steps(count):
            for _ in range(count):
                x = data[torch.randint(rows, (BATCH,))]
                loc, log_scale = encoder(x).chunk(2, dim=1)
                noise = torch.randn_like(loc)
                z = loc + log_scale.exp() * noise
                loss = nn.functional.binary_cross_entropy_with_logits(decoder(z), x, reduction="sum")
                loss = loss + (0.5 * (z * z - noise * noise) - log_scale).sum()
                adam.zero_grad()
                (rows / BATCH * loss).backward()
                adam.step()

        return min(
            torch.set_num_threads(count) or measure_min_seconds(run_steps, BUDGET) for count in thread_counts
        )

    return {name: time_vae(*sizes) for name, sizes in VAES.items()}


if __name__ == "__main__":
    print(json.dumps({"numpyro": time_numpyro, "torch": time_torch}[sys.argv[1]](sys.argv[2])))
