"""An engine whose KV is as small as a test needs."""

from unittest import mock

from workerpool.engine.runtime import memory


def kv_blocks(count):
    """Load with a KV of just so many blocks."""
    plan = memory.plan

    def with_that_kv(*arguments):
        planned = plan(*arguments)
        return planned._replace(kv_shape=(*planned.kv_shape[:2], count + 1, *planned.kv_shape[3:]))

    return mock.patch.object(memory, "plan", with_that_kv)
