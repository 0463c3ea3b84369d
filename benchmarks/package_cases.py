"""Whole runs of packages that communicate much: cases as in cases.py. contestants.py lists what they need."""

import numpy as np
from cases import repeat
from mpi4py import MPI
from payloads import numbers


def fft(comm, side):
    """mpi4py-fft: plan a 3-D transform, and go there and back 20 times."""
    from mpi4py_fft import PFFT, newDistArray

    def program():
        plan = PFFT(comm, [side] * 3, dtype=complex, grid=(-1,), planner_effort="FFTW_ESTIMATE")
        field = newDistArray(plan, False)
        field[...] = numbers(comm, field.shape)
        for _ in range(20):
            field = plan.backward(plan.forward(field), field)
        plan.destroy()
        return np.array(field)

    return repeat(program)


def _log_probability(point):
    return -0.5 * point @ point


def sampler(comm, steps):
    """emcee, with schwimmbad's pool."""
    import emcee
    from schwimmbad import MPIPool

    own = comm.Dup()  # each pool sends its workers one more message at exit

    def program():
        try:
            pool = MPIPool(own)
        except SystemExit:  # a worker, once the pool is closed
            return None
        np.random.seed(1)
        with pool:
            ensemble = emcee.EnsembleSampler(64, 5, _log_probability, pool=pool)
            return ensemble.run_mcmc(np.random.randn(64, 5), steps).coords

    return repeat(program)


def training(comm, width):
    """scikit-learn: each rank trains a network on its own batches, and all average their weights after each step."""
    from sklearn.neural_network import MLPRegressor

    inputs = np.random.default_rng(comm.rank).random((16, 64))

    def program():
        network = MLPRegressor(hidden_layer_sizes=(width, width), solver="sgd", random_state=0)
        for _ in range(20):
            network.partial_fit(inputs, inputs.sum(axis=1))
            for weights in network.coefs_ + network.intercepts_:
                comm.Allreduce(MPI.IN_PLACE, weights)
                weights /= comm.size
        return network.predict(inputs)

    return repeat(program)


def halo_solver(comm, side):
    """PyLops-MPI: least squares by conjugate gradients, with a stencil whose rows are distributed."""
    import pylops_mpi

    def program():
        stencil = pylops_mpi.MPISecondDerivative((side, side), base_comm=comm)
        image = pylops_mpi.DistributedArray(side * side, comm)
        image[:] = numbers(comm, image.local_shape)
        return pylops_mpi.cgls(stencil, stencil @ image, image.zeros_like(), niter=30, tol=0)[0].asarray()

    return repeat(program)


def nested_sampling(comm, calls):
    """UltraNest, which uses COMM_WORLD by itself."""
    import logging

    import ultranest

    logging.getLogger("ultranest").addHandler(logging.NullHandler())  # or it adds one that prints

    def program():
        np.random.seed(comm.rank)
        search = ultranest.ReactiveNestedSampler(["x", "y"], lambda point: 200 * _log_probability(point - 0.5))
        result = search.run(min_num_live_points=100, max_ncalls=calls, show_status=False, viz_callback=False)
        return result["logz"], result["ncall"]

    return repeat(program)
