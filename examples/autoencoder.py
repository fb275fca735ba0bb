"""A variational autoencoder for scikit-learn's handwritten digits, trained on minibatches."""

import numpy as np
from sklearn.datasets import load_digits

import fastelbo as fe
from fastelbo import distributions as dist

HIDDEN, LATENTS = 64, 8


def decoder(images):
    with fe.plate("image", len(images)):
        z = fe.sample("z", dist.Normal(np.zeros(LATENTS), 1).to_event(1))
        logits = fe.deterministic("logits", fe.dense("decoder", z, [HIDDEN, images.shape[1]]))
        fe.sample("pixels", dist.Bernoulli(logits=logits).to_event(1), obs=images)


def encoder(images):
    code = fe.dense("encoder", images, [HIDDEN, 2 * LATENTS])
    with fe.plate("image", len(images)):
        fe.sample("z", dist.Normal(code[:, :LATENTS], np.exp(code[:, LATENTS:])).to_event(1))


def print_images(images):
    for rows in images.reshape(-1, 8, 8).transpose(1, 0, 2):
        print("  ".join("".join(" .+#"[int(3.99 * pixel)] for pixel in row) for row in rows))
    print()


digits = np.random.default_rng(0).permutation(load_digits().data > 7)
training, held_out = digits[:1500], digits[1500:]

# Early stopping: the training ELBO keeps increasing long after the held-out ELBO has peaked.
fit = fe.fit(
    fe.Model(decoder, training),
    guide=encoder,
    batch_size=128,
    seed=0,
    callback=lambda step: step.gradients > 2000,
)
print(f"ELBO for each training image: {fit.elbo.value / len(training):.2f}")

# The fitted encoder gives q for images that it has never seen.
new = fit.model.with_data(held_out)
print(f"ELBO for each held-out image: {fe.elbo(new, fit.q, draws=20, seed=0).value / len(held_out):.2f}")
bound = fe.iw_elbo(new, fit.q, k=100, draws=200, seed=0)
print(f"The importance-weighted bound, with 100 draws for each: {bound.value / len(held_out):.2f}")

print("\nHeld-out images, and what the decoder makes of their codes:")
print_images(held_out[:8])
print_images((fit.q.sample(new, 50, seed=0)["logits"][:, :8] > 0).mean(axis=0))
