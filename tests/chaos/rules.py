"""The numbers that the workload declares and the checker holds it to."""

NAMESPACE = "chaos"
LEASE = 2.0

SLOTS = {"tenant": 3, "memory": 10, "cores": 2, "pin": 1, "account": 1, "batches": 2}
SLOTS |= {"narrow": 4, "group": 3, "tick": 1}  # a queue's semaphore, each group's cap, and a schedule
RATES = {"quota": 20, "shared": 60}
RATE_PERIOD = 1.0

RETRIES = 2
BATCH_SIZE = 10
TICK_SECONDS = 1
