"""How a job's nodes share their statuses, and how node 0 judges them."""
