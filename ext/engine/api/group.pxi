# MPI.Group

cdef Members no_members = Members(())
NO_MEMBERS = no_members


cdef inline Members members_of(group):
    if (<GroupHandle?>group)._state is None:
        raise MPIError(errors.ERR_GROUP, "the Group is null or freed")
    return <Members>(<GroupHandle>group)._state


cdef inline object group_of(cls, names):
    return handle_of(cls, new_members(names) if len(names) else no_members)


cdef inline object name_at(Members members, rank):
    cdef Py_ssize_t index = as_index(rank)
    if not 0 <= index < members.size:
        raise MPIError(errors.ERR_RANK, f"the group has {members.size} ranks, but rank {index} was named")
    return members.names[index]


cdef tuple names_at(Members members, ranks):
    cdef tuple names = tuple([name_at(members, rank) for rank in ranks])
    if len(names) > 1 and len(set(names)) < len(names):
        raise MPIError(errors.ERR_RANK, "a rank is named twice")
    return names


cdef list filtered(Members members, others, bint among):
    cdef set known = set(others)
    return [name for name in members.names if (name in known) == among]


cdef list ranks_in(ranges):
    cdef int first, last, step
    cdef list ranks = []
    for first, last, step in ranges:
        ranks += range(first, <int64_t>last + (1 if step > 0 else -1), step)
    return ranks


@cython.no_gc
cdef class GroupHandle(Handle):
    """The compiled part of MPI.Group."""

    _kind = "Group"

    def _live(self):
        return members_of(self)

    def Get_size(self):
        return members_of(self).size

    def Get_rank(self):
        return members_of(self).rank

    @property
    def size(self):
        return members_of(self).size

    @property
    def rank(self):
        return members_of(self).rank

    def Translate_ranks(self, ranks=None, group=None):
        """This group's ranks as ranks of `group`, by default COMM_WORLD's."""
        cdef Members mine = members_of(self)
        first = <uint64_t>my_job.jobid << 32
        theirs = range(first, first + my_job.record.size) if group is None else members_of(group).names
        cdef dict rank_of = None if type(theirs) is range else dict(zip(theirs, range(len(theirs))))
        cdef list result = []
        for rank in range(mine.size) if ranks is None else ranks:
            if rank != <int>PROC_NULL:
                name = name_at(mine, rank)
                rank = (rank_of.get(name, <int>UNDEFINED) if rank_of is not None else
                        theirs.index(name) if name in theirs else <int>UNDEFINED)
            result.append(rank)
        return result

    def Dup(self):
        return group_of(type(self), members_of(self).names)

    @classmethod
    def Union(cls, group1, group2):
        first = members_of(group1).names
        return group_of(cls, [*first, *filtered(members_of(group2), first, False)])

    @classmethod
    def Intersection(cls, group1, group2):
        return group_of(cls, filtered(members_of(group1), members_of(group2).names, True))

    @classmethod
    def Difference(cls, group1, group2):
        return group_of(cls, filtered(members_of(group1), members_of(group2).names, False))

    def Incl(self, ranks):
        return group_of(type(self), names_at(members_of(self), ranks))

    def Excl(self, ranks):
        return group_of(type(self), filtered(members_of(self), names_at(members_of(self), ranks), False))

    def Range_incl(self, ranks):
        return GroupHandle.Incl(self, ranks_in(ranks))

    def Range_excl(self, ranks):
        return GroupHandle.Excl(self, ranks_in(ranks))

    def Free(self):
        members_of(self)
        self.release()
