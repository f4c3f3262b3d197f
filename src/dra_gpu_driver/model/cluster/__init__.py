"""The whole cluster, as the scheduler sees it. Tens of thousands of these are kept, so they are small."""
