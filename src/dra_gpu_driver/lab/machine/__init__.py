"""The lab's node: a set of namespaces, and the first process in them."""
