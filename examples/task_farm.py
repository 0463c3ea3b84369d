"""Rank 0 hands out tasks to whichever worker is free:  python -m pyrte -n 4 examples/task_farm.py"""

from mpi4py import MPI


def work(task):
    return {"id": task["id"], "value": sum(number * number for number in range(task["terms"]))}


def farm(comm, count):
    """Returns the sum of all results, on rank 0."""
    if comm.rank:
        comm.send(None, 0)
        while (task := comm.recv(source=0)) is not None:
            comm.send(work(task), 0)
        return None
    tasks = ({"id": number, "terms": number % 40} for number in range(count))
    status, busy, total = MPI.Status(), comm.size - 1, 0
    while busy:
        result = comm.recv(status=status)
        total += result["value"] if result else 0
        task = next(tasks, None)
        busy -= task is None
        comm.send(task, status.source)
    return total + sum(work(task)["value"] for task in tasks)


if __name__ == "__main__":
    total = farm(MPI.COMM_WORLD, 1000)
    if total is not None:
        print(f"the results add up to {total}")
