"""The kernels for residual streams and for tables, against the reference on equal inputs."""

import jax
import numpy as np
import pytest
from test_kernels import BACKENDS, FASTEST, PLAIN
from test_mixer_kernels import gaussian

from moejax.models.tables import encode_rows, open_table, row_words


@pytest.mark.parametrize(("tokens", "streams", "rounds"), [(1, 1, 1), (37, 4, 20), (9, 8, 3)])
def test_stream_weights(tokens, streams, rounds):
    logits = 5 * gaussian(0, tokens, streams * (streams + 2))
    expected = jax.jit(PLAIN.ops.stream_weights, static_argnums=(1, 2))(logits, rounds, 1e-6)
    for backend in BACKENDS:
        actual = backend.ops.stream_weights(logits, rounds, 1e-6)
        np.testing.assert_allclose(actual, expected, rtol=(rounds + 8) * 8 * 2.0**-24)
        np.testing.assert_array_equal(
            backend.ops.stream_weights(logits[-1:], rounds, 1e-6), actual[-1:]
        )


def test_looking_up_rows_past_four_gigabytes(tmp_path):
    columns, places = 157, np.array([0, 24, 2**24 + 1, 2**25 - 1])
    with (tmp_path / "table").open("wb") as file:  # It has holes, and takes no room.
        for place, row in zip(places, encode_rows(gaussian(0, 4, columns)), strict=True):
            file.seek(place * 4 * row_words(columns))
            file.write(row.tobytes())
    table, rows = open_table(tmp_path / "table", columns), places[[[3, 0, 1], [2, 2, 3]]]
    found, _ = FASTEST.ops.look_up(table, rows)
    np.testing.assert_array_equal(found, table.read(rows))
    assert np.abs(found).max(axis=2).min() > 1
    for row in (-1, 2**25):
        with pytest.raises(Exception, match="outside the table"):
            np.asarray(FASTEST.ops.look_up(table, np.array([[row]]))[0])
