import jax
import sharding


def test_each_process_sees_the_others_devices():
    assert jax.process_count() == 2
    assert jax.device_count() == 2 * jax.local_device_count()


def test_the_mean_is_over_the_rows_of_all_processes():
    rows = [10 * jax.process_index()] * jax.local_device_count()
    assert sharding.mean(sharding.from_local_rows(rows)) == 5
