"""A kubeconfig for a server of the test's own."""

import json


def write_kubeconfig(path, server, **user):
    config = {
        "clusters": [{"name": "c", "cluster": {"server": server}}],
        "users": [{"name": "c", "user": user}],
        "contexts": [{"name": "c", "context": {"cluster": "c", "user": "c"}}],
        "current-context": "c",
    }
    path.write_text(json.dumps(config))
    return path
