"""Inside a rank: joining the job, running the app, and talking to the node's daemon."""
