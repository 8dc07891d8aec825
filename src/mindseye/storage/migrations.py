"""Bringing the stored description of an agent up to the current format."""

from mindseye.storage.files import Tree

# For each format, the architecture keys that it added, with the values that describe every earlier agent.
_ADDED_ARCHITECTURE_KEYS = {
    3: {
        "optimizer": "cmaes",
        "time_horizon": 0,
        "policy_hidden": 128,
        "policy_layers": 2,
        "policy_lstm_size": 0,
        "standardize_frames": False,
    },
}


def migrate_agent_tree(tree: Tree, format_version: int) -> Tree:
    """Return the agent `tree` of a file with `format_version`, with the keys that later formats added."""
    for version, values in _ADDED_ARCHITECTURE_KEYS.items():
        if format_version < version:
            tree = tree | {"architecture": values | tree["architecture"]}
    return tree
