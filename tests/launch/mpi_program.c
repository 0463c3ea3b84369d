/* Prints its view of the world. With an argument, rank 1 does something else first. */
#include <mpi.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

int main(int argc, char **argv)
{
    const char *what = argc > 1 ? argv[1] : "";
    char host[256], port[MPI_MAX_PORT_NAME] = "";
    int rank, size, sum, near, first, *appnum, found;
    MPI_Comm node;
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &size);
    if (rank == 1) {
        if (!strcmp(what, "abort"))
            MPI_Abort(MPI_COMM_WORLD, 7);
        if (!strcmp(what, "crash"))
            raise(SIGSEGV);
        if (!strcmp(what, "kill"))
            raise(SIGKILL);
        if (!strcmp(what, "leave"))
            _exit(0);
        if (!strcmp(what, "spawn"))
            MPI_Comm_spawn("true", MPI_ARGV_NULL, 1, MPI_INFO_NULL, 0, MPI_COMM_SELF, &node, MPI_ERRCODES_IGNORE);
        if (!strcmp(what, "child") && system(argv[0]))
            return 1;
        if (!strcmp(what, "names"))
            MPI_Publish_name("service", MPI_INFO_NULL, "harbour");
    }
    if (!strcmp(what, "wait")) {
        puts("waiting");
        fflush(stdout);
        getchar();
    }
    MPI_Allreduce(&rank, &sum, 1, MPI_INT, MPI_SUM, MPI_COMM_WORLD);
    if (!strcmp(what, "names")) {
        MPI_Lookup_name("service", MPI_INFO_NULL, port);
        MPI_Barrier(MPI_COMM_WORLD);
        if (rank == 1)
            MPI_Unpublish_name("service", MPI_INFO_NULL, port);
        MPI_Barrier(MPI_COMM_WORLD);
        MPI_Comm_set_errhandler(MPI_COMM_WORLD, MPI_ERRORS_RETURN);
        MPI_Comm_set_errhandler(MPI_COMM_SELF, MPI_ERRORS_RETURN);
        if (strcmp(port, "harbour") || MPI_Lookup_name("service", MPI_INFO_NULL, port) == MPI_SUCCESS)
            return 1;
    }
    MPI_Comm_split_type(MPI_COMM_WORLD, MPI_COMM_TYPE_SHARED, 0, MPI_INFO_NULL, &node);
    MPI_Comm_size(node, &near);
    MPI_Allreduce(&rank, &first, 1, MPI_INT, MPI_MIN, node);
    MPI_Comm_get_attr(MPI_COMM_WORLD, MPI_APPNUM, &appnum, &found);
    gethostname(host, sizeof host);
    printf("rank=%d size=%d sum=%d near=%d first=%d app=%d host=%s\n", rank, size, sum, near, first,
           found ? *appnum : -1, host);
    return MPI_Finalize();
}
