"""Process groups, transport, weight placement and gradient reduction."""
