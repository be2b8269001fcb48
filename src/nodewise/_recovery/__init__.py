"""What follows when an attempt ends or a node is lost: restarts, spares, requeues and the sentinel."""
