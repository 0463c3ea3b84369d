# A communicator's collective methods.

@cython.no_gc
cdef class Communicator(PointToPoint):
    """The compiled part of MPI.Comm. Upper-case methods take buffers, lower-case ones objects."""

    cdef inline Schedule blocking(self):
        return new_schedule(self.context(), True)

    cdef inline Schedule deferred(self):
        return new_schedule(self.context(), False)

    cdef inline Schedule planned(self):
        cdef Schedule s = self.deferred()
        s.persistent = True
        return s

    def Barrier(self):
        barrier(self.blocking())

    def Ibarrier(self):
        return request_for(barrier(self.deferred()))

    def Barrier_init(self, info=None):
        return persistent_collective(barrier(self.planned()))

    def Bcast(self, buf, int root=0):
        bcast(self.blocking(), buf, root)

    def Ibcast(self, buf, int root=0):
        return request_for(bcast(self.deferred(), buf, root))

    def Bcast_init(self, buf, int root=0, info=None):
        return persistent_collective(bcast(self.planned(), buf, root))

    def Gather(self, sendbuf, recvbuf, int root=0):
        gather(self.blocking(), sendbuf, recvbuf, root, REGULAR)

    def Igather(self, sendbuf, recvbuf, int root=0):
        return request_for(gather(self.deferred(), sendbuf, recvbuf, root, REGULAR))

    def Gather_init(self, sendbuf, recvbuf, int root=0, info=None):
        return persistent_collective(gather(self.planned(), sendbuf, recvbuf, root, REGULAR))

    def Gatherv(self, sendbuf, recvbuf, int root=0):
        gather(self.blocking(), sendbuf, recvbuf, root, VECTOR)

    def Igatherv(self, sendbuf, recvbuf, int root=0):
        return request_for(gather(self.deferred(), sendbuf, recvbuf, root, VECTOR))

    def Gatherv_init(self, sendbuf, recvbuf, int root=0, info=None):
        return persistent_collective(gather(self.planned(), sendbuf, recvbuf, root, VECTOR))

    def Scatter(self, sendbuf, recvbuf, int root=0):
        scatter(self.blocking(), sendbuf, recvbuf, root, REGULAR)

    def Iscatter(self, sendbuf, recvbuf, int root=0):
        return request_for(scatter(self.deferred(), sendbuf, recvbuf, root, REGULAR))

    def Scatter_init(self, sendbuf, recvbuf, int root=0, info=None):
        return persistent_collective(scatter(self.planned(), sendbuf, recvbuf, root, REGULAR))

    def Scatterv(self, sendbuf, recvbuf, int root=0):
        scatter(self.blocking(), sendbuf, recvbuf, root, VECTOR)

    def Iscatterv(self, sendbuf, recvbuf, int root=0):
        return request_for(scatter(self.deferred(), sendbuf, recvbuf, root, VECTOR))

    def Scatterv_init(self, sendbuf, recvbuf, int root=0, info=None):
        return persistent_collective(scatter(self.planned(), sendbuf, recvbuf, root, VECTOR))

    def Allgather(self, sendbuf, recvbuf):
        allgather(self.blocking(), sendbuf, recvbuf, REGULAR)

    def Iallgather(self, sendbuf, recvbuf):
        return request_for(allgather(self.deferred(), sendbuf, recvbuf, REGULAR))

    def Allgather_init(self, sendbuf, recvbuf, info=None):
        return persistent_collective(allgather(self.planned(), sendbuf, recvbuf, REGULAR))

    def Allgatherv(self, sendbuf, recvbuf):
        allgather(self.blocking(), sendbuf, recvbuf, VECTOR)

    def Iallgatherv(self, sendbuf, recvbuf):
        return request_for(allgather(self.deferred(), sendbuf, recvbuf, VECTOR))

    def Allgatherv_init(self, sendbuf, recvbuf, info=None):
        return persistent_collective(allgather(self.planned(), sendbuf, recvbuf, VECTOR))

    def Alltoall(self, sendbuf, recvbuf):
        alltoall(self.blocking(), sendbuf, recvbuf, REGULAR)

    def Ialltoall(self, sendbuf, recvbuf):
        return request_for(alltoall(self.deferred(), sendbuf, recvbuf, REGULAR))

    def Alltoall_init(self, sendbuf, recvbuf, info=None):
        return persistent_collective(alltoall(self.planned(), sendbuf, recvbuf, REGULAR))

    def Alltoallv(self, sendbuf, recvbuf):
        alltoall(self.blocking(), sendbuf, recvbuf, VECTOR)

    def Ialltoallv(self, sendbuf, recvbuf):
        return request_for(alltoall(self.deferred(), sendbuf, recvbuf, VECTOR))

    def Alltoallv_init(self, sendbuf, recvbuf, info=None):
        return persistent_collective(alltoall(self.planned(), sendbuf, recvbuf, VECTOR))

    def Alltoallw(self, sendbuf, recvbuf):
        alltoall(self.blocking(), sendbuf, recvbuf, TYPED)

    def Ialltoallw(self, sendbuf, recvbuf):
        return request_for(alltoall(self.deferred(), sendbuf, recvbuf, TYPED))

    def Alltoallw_init(self, sendbuf, recvbuf, info=None):
        return persistent_collective(alltoall(self.planned(), sendbuf, recvbuf, TYPED))

    def Reduce(self, sendbuf, recvbuf, op=None, int root=0):
        reduce(self.blocking(), sendbuf, recvbuf, op, root)

    def Ireduce(self, sendbuf, recvbuf, op=None, int root=0):
        return request_for(reduce(self.deferred(), sendbuf, recvbuf, op, root))

    def Reduce_init(self, sendbuf, recvbuf, op=None, int root=0, info=None):
        return persistent_collective(reduce(self.planned(), sendbuf, recvbuf, op, root))

    def Allreduce(self, sendbuf, recvbuf, op=None):
        reduce_everywhere(self.blocking(), sendbuf, recvbuf, op, ALLREDUCE)

    def Iallreduce(self, sendbuf, recvbuf, op=None):
        return request_for(reduce_everywhere(self.deferred(), sendbuf, recvbuf, op, ALLREDUCE))

    def Allreduce_init(self, sendbuf, recvbuf, op=None, info=None):
        return persistent_collective(reduce_everywhere(self.planned(), sendbuf, recvbuf, op, ALLREDUCE))

    def Scan(self, sendbuf, recvbuf, op=None):
        reduce_everywhere(self.blocking(), sendbuf, recvbuf, op, SCAN)

    def Iscan(self, sendbuf, recvbuf, op=None):
        return request_for(reduce_everywhere(self.deferred(), sendbuf, recvbuf, op, SCAN))

    def Scan_init(self, sendbuf, recvbuf, op=None, info=None):
        return persistent_collective(reduce_everywhere(self.planned(), sendbuf, recvbuf, op, SCAN))

    def Exscan(self, sendbuf, recvbuf, op=None):
        reduce_everywhere(self.blocking(), sendbuf, recvbuf, op, EXSCAN)

    def Iexscan(self, sendbuf, recvbuf, op=None):
        return request_for(reduce_everywhere(self.deferred(), sendbuf, recvbuf, op, EXSCAN))

    def Exscan_init(self, sendbuf, recvbuf, op=None, info=None):
        return persistent_collective(reduce_everywhere(self.planned(), sendbuf, recvbuf, op, EXSCAN))

    def Reduce_scatter_block(self, sendbuf, recvbuf, op=None):
        reduce_scatter(self.blocking(), sendbuf, recvbuf, None, op, True)

    def Ireduce_scatter_block(self, sendbuf, recvbuf, op=None):
        return request_for(reduce_scatter(self.deferred(), sendbuf, recvbuf, None, op, True))

    def Reduce_scatter_block_init(self, sendbuf, recvbuf, op=None, info=None):
        return persistent_collective(reduce_scatter(self.planned(), sendbuf, recvbuf, None, op, True))

    def Reduce_scatter(self, sendbuf, recvbuf, recvcounts=None, op=None):
        reduce_scatter(self.blocking(), sendbuf, recvbuf, recvcounts, op, False)

    def Ireduce_scatter(self, sendbuf, recvbuf, recvcounts=None, op=None):
        return request_for(reduce_scatter(self.deferred(), sendbuf, recvbuf, recvcounts, op, False))

    def Reduce_scatter_init(self, sendbuf, recvbuf, recvcounts=None, op=None, info=None):
        return persistent_collective(reduce_scatter(self.planned(), sendbuf, recvbuf, recvcounts, op, False))

    def Neighbor_allgather(self, sendbuf, recvbuf):
        neighbour_allgather(self.blocking(), sendbuf, recvbuf, REGULAR)

    def Ineighbor_allgather(self, sendbuf, recvbuf):
        return request_for(neighbour_allgather(self.deferred(), sendbuf, recvbuf, REGULAR))

    def Neighbor_allgather_init(self, sendbuf, recvbuf, info=None):
        return persistent_collective(neighbour_allgather(self.planned(), sendbuf, recvbuf, REGULAR))

    def Neighbor_allgatherv(self, sendbuf, recvbuf):
        neighbour_allgather(self.blocking(), sendbuf, recvbuf, VECTOR)

    def Ineighbor_allgatherv(self, sendbuf, recvbuf):
        return request_for(neighbour_allgather(self.deferred(), sendbuf, recvbuf, VECTOR))

    def Neighbor_allgatherv_init(self, sendbuf, recvbuf, info=None):
        return persistent_collective(neighbour_allgather(self.planned(), sendbuf, recvbuf, VECTOR))

    def Neighbor_alltoall(self, sendbuf, recvbuf):
        neighbour_alltoall(self.blocking(), sendbuf, recvbuf, REGULAR)

    def Ineighbor_alltoall(self, sendbuf, recvbuf):
        return request_for(neighbour_alltoall(self.deferred(), sendbuf, recvbuf, REGULAR))

    def Neighbor_alltoall_init(self, sendbuf, recvbuf, info=None):
        return persistent_collective(neighbour_alltoall(self.planned(), sendbuf, recvbuf, REGULAR))

    def Neighbor_alltoallv(self, sendbuf, recvbuf):
        neighbour_alltoall(self.blocking(), sendbuf, recvbuf, VECTOR)

    def Ineighbor_alltoallv(self, sendbuf, recvbuf):
        return request_for(neighbour_alltoall(self.deferred(), sendbuf, recvbuf, VECTOR))

    def Neighbor_alltoallv_init(self, sendbuf, recvbuf, info=None):
        return persistent_collective(neighbour_alltoall(self.planned(), sendbuf, recvbuf, VECTOR))

    def Neighbor_alltoallw(self, sendbuf, recvbuf):
        neighbour_alltoall(self.blocking(), sendbuf, recvbuf, TYPED)

    def Ineighbor_alltoallw(self, sendbuf, recvbuf):
        return request_for(neighbour_alltoall(self.deferred(), sendbuf, recvbuf, TYPED))

    def Neighbor_alltoallw_init(self, sendbuf, recvbuf, info=None):
        return persistent_collective(neighbour_alltoall(self.planned(), sendbuf, recvbuf, TYPED))

    def bcast(self, obj, int root=0):
        cdef Schedule s = self.blocking()
        cdef Pickled data = pickled(obj) if is_root(s.context, root) else awaited()
        s.open(BCAST | OF_OBJECTS, root)
        run_bcast(s, data, root)
        s.finish()
        return None if root < 0 else data.load()

    def gather(self, sendobj, int root=0):
        cdef Schedule s = self.blocking()
        cdef list blocks = awaited_from_each(s.context.remote.size) if is_root(s.context, root) else None
        cdef Pickled mine = None if root < 0 else pickled(sendobj)
        s.open(GATHER | OF_OBJECTS, root)
        run_gather(s, mine, blocks, root)
        s.finish()
        return None if blocks is None else loaded(blocks)

    def scatter(self, sendobj, int root=0):
        cdef Schedule s = self.blocking()
        cdef list blocks = pickled_for_each(s.context.remote.size, sendobj) if is_root(s.context, root) else None
        cdef Pickled mine = None if root < 0 else awaited()
        s.open(SCATTER | OF_OBJECTS, root)
        run_scatter(s, blocks, mine, root)
        s.finish()
        return None if mine is None else mine.load()

    def allgather(self, sendobj):
        return allgather_objects(self.blocking(), sendobj)

    def alltoall(self, sendobj):
        cdef Schedule s = self.blocking()
        cdef list outgoing = pickled_for_each(s.context.remote.size, sendobj)
        cdef list incoming = awaited_from_each(len(outgoing))
        s.open(ALLTOALL | OF_OBJECTS)
        if all_go_by_node(s):
            run_routed(s, outgoing, incoming)
        else:
            run_exchange(s, outgoing, incoming)
        s.finish()
        return loaded(incoming)

    def reduce(self, sendobj, op=None, int root=0):
        cdef Schedule s = self.blocking()
        cdef Pickled target = awaited() if is_root(s.context, root) else None
        cdef Pickled mine = None if root < 0 else pickled(sendobj)
        s.operator = operator_of(op, True)
        s.open(REDUCE_TO_ROOT | OF_OBJECTS, root)
        run_reduce(s, mine, target, root)
        s.finish()
        return None if target is None else target.load()

    def allreduce(self, sendobj, op=None):
        return reduce_objects(self.blocking(), sendobj, op, ALLREDUCE)

    def scan(self, sendobj, op=None):
        return reduce_objects(self.blocking(), sendobj, op, SCAN)

    def exscan(self, sendobj, op=None):
        return reduce_objects(self.blocking(), sendobj, op, EXSCAN)

    def neighbor_allgather(self, sendobj):
        return exchange_objects(self.blocking(), sendobj, NEIGHBOUR_ALLGATHER)

    def neighbor_alltoall(self, sendobj):
        return exchange_objects(self.blocking(), sendobj, NEIGHBOUR_ALLTOALL)

    # Cartcomm gives these their names.

    def _shift(self, int direction, int disp):
        return shifted(self.context(), direction, disp)

    def _coords(self, int rank):
        return coords_of(self.context(), rank)

    def _cart_rank(self, coords):
        return rank_at(self.context(), coords)
