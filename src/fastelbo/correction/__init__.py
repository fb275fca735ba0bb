"""The last step of `fit`: check q's marginals, and do the least that makes them accurate."""

from fastelbo.correction.pipeline import correct_posterior, draw_more_points, should_correct

__all__ = ["correct_posterior", "draw_more_points", "should_correct"]
