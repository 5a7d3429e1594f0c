"""A scheduling policy: the request with the fewest tokens, prompt and `max_tokens` together, goes first.

It lowers the median wait, and may starve long requests while short ones keep coming.

    minidist bench --plugins examples.plugins.shortest_first --scheduling-policy shortest-first
"""

from minidist import register_scheduling_policy

register_scheduling_policy("shortest-first", lambda sequence: sequence.max_len)
