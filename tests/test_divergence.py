import numpy as np
import pytest

from lanewise.engine.divergence import Divergence, logits_for


def test_the_figures_cover_all_that_was_added(rng):
    original = rng.normal(500, 1, (40, 300)).astype(np.float32)
    logits = original + rng.normal(-900, 0.5, original.shape).astype(np.float32)
    p, q = (each - np.logaddexp.reduce(each, axis=1, keepdims=True) for each in np.float64([original, logits]))
    expected = (np.exp(p) * (p - q)).sum(axis=1)
    original.flags.writeable = logits.flags.writeable = False
    divergence = Divergence()
    divergence.add(original[:7], logits[:7])
    divergence.add(original[7:], logits[7:])
    assert divergence.tokens == 40
    assert divergence.mean == pytest.approx(expected.mean(), rel=1e-4)
    assert divergence.standard_error == pytest.approx(expected.std(ddof=1) / 40**0.5, rel=1e-4)
    assert divergence.percentile(99) == pytest.approx(np.percentile(expected, 99), rel=1e-4)
    assert 0 < divergence.top_agreement == np.mean(p.argmax(axis=1) == q.argmax(axis=1)) < 1


def test_tokens_that_the_original_rules_out_do_not_count():
    divergence = Divergence()
    divergence.add(np.float32([[0, -17, -np.inf]]), np.float32([[0, -1e9, -np.inf]]))
    assert divergence.mean == pytest.approx(0, abs=1e-6)


def test_logits_that_give_no_figure_are_refused():
    divergence, good, bad = Divergence(), np.float32([[0, 1]]), np.float32([[0, np.nan]])
    for pair in (good, bad), (bad, good):
        with pytest.raises(ValueError, match="not finite"):
            divergence.add(*pair)
    with pytest.raises(ValueError, match=r"not \(1, 2\), \(1, 1\)"):
        divergence.add(good, good[:, :1])
    with pytest.raises(ValueError, match="no logits"):
        divergence.percentile(50)


def test_logits_for_gives_only_the_rows_that_predict_the_last_tokens(model):
    tokens = list(range(20, 50))
    np.testing.assert_array_equal(logits_for(model, tokens, 16), model.logits(tokens)[15:-1])
    with pytest.raises(ValueError, match="from 1 to 30"):
        logits_for(model, tokens, 0)
