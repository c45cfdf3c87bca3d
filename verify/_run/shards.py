"""Deals the checks out among the shards of a run."""

from collections.abc import Sequence

import pytest

from kverify._run.item import CheckItem


def of_other_shards(items: Sequence[pytest.Item], shard: tuple[int, int]) -> list[CheckItem]:
    """Dealt by name, so that the order of collection does not matter.

    A file that cannot be imported stays in every shard: on a machine where it alone breaks, it shifts the
    deal, and so that must not go unseen.
    """
    index, count = shard
    checks = [item for item in items if isinstance(item, CheckItem) and not item.hides_checks]
    mine = set(sorted({(item.check, item.dtype) for item in checks})[index - 1 :: count])
    return [item for item in checks if (item.check, item.dtype) not in mine]
