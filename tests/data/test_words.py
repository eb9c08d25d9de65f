import jax
import jax.numpy as jnp
import numpy as np

from jaxboost.data.words import floor_words, from_words, to_words

SINGLE = np.finfo(np.float32)
RNG = np.random.default_rng(0)
SPECIAL = [0.0, 1.0, 0.1, 1 - 2.0**-53, 1e-300, 5e-324, 1e300, np.inf, 2.0**128, 1700000000.5]
SPECIAL += [np.nextafter(float(limit), way) for limit in (SINGLE.max, SINGLE.tiny) for way in (0, float(limit), np.inf)]
DOUBLES = np.concatenate([SPECIAL, np.negative(SPECIAL), RNG.normal(size=5000) * 10.0 ** RNG.integers(-50, 50, 5000)])


def test_host_words_keep_every_bit():
    words = to_words(DOUBLES)
    assert words.shape == (len(DOUBLES), 2) and words.dtype == np.uint32
    assert from_words(words).tobytes() == DOUBLES.tobytes()
    assert from_words(to_words(0.1)) == 0.1
    matrix = DOUBLES[:12].astype(">f8").reshape(3, 4).T
    np.testing.assert_array_equal(from_words(to_words(matrix)), matrix)


def test_device_words_equal_host_words():
    singles = RNG.integers(0, 2**32, 5000, np.uint32).view(np.float32)
    singles = np.append(singles[abs(singles) >= SINGLE.tiny], np.float32([0.0, -0.0, np.inf, -np.inf, np.nan]))
    np.testing.assert_array_equal(jax.jit(to_words)(singles), to_words(singles))


def test_floor_is_the_largest_normal_float32_that_is_not_above():
    with np.errstate(over="ignore"):
        expected = DOUBLES.astype(np.float32)
        expected = np.where(expected > DOUBLES, np.nextafter(expected, -np.inf), expected)
    expected = np.where(abs(expected) < SINGLE.tiny, np.where(expected < 0, -SINGLE.tiny, 0), expected)
    np.testing.assert_array_equal(jax.jit(lambda words: floor_words(words, np.float32))(to_words(DOUBLES)), expected)


def test_x64_mode_keeps_float64():
    with jax.enable_x64(True):
        words = to_words(jnp.asarray(DOUBLES))
        np.testing.assert_array_equal(words, to_words(DOUBLES))
        np.testing.assert_array_equal(floor_words(words, np.float64), DOUBLES)
