"""`kverify bench`: the implementations of each op, timed side by side."""
