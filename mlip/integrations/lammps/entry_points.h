// The two ways in which the styles reach LAMMPS: `plugin load`, and pair.py. It is the last part of pair_mlip.cpp.

namespace {

Pair *new_pair(LAMMPS *lmp) { return new PairMLIP(lmp); }
Fix *new_watch(LAMMPS *lmp, int count, char **words) { return new FixWatch(lmp, count, words); }

void add_styles(LAMMPS *lmp) {
  (*lmp->force->pair_map)["mlip"] = new_pair, (*lmp->modify->fix_map)["mlip/watch"] = new_watch;
  note_commands(lmp);
}

struct AddStyles : Command {  // `clear` forgets styles that are no plugin's, and keeps added commands
  explicit AddStyles(LAMMPS *lmp) : Command(lmp) {}
  void command(int, char **) override { add_styles(lmp); }
};

struct Registration {  // `lammpsplugin_t` of LAMMPS's manual, whose header not every installation has
  const char *version, *style, *name, *info, *author;
  void *creator, *handle;
};

#ifdef __x86_64__
__attribute__((target("no-avx")))
#endif
void refuse(const char *built_for) {
  std::fprintf(stderr, "ERROR: the mlip plugin was built for %s; build it here, as its CMakeLists.txt says\n",
               built_for);
  std::_Exit(1);  // nothing of LAMMPS can safely be called
}

#ifdef __AVX2__
// This runs before any other code of the library, and itself uses none of the instructions that it asks about.
__attribute__((constructor(101), target("no-avx"))) void check_processor() {
  __builtin_cpu_init();
  const bool has_all = mlip::LANES == 16 ? __builtin_cpu_supports("avx512f") : __builtin_cpu_supports("avx2");
  if (!has_all) refuse(mlip::LANES == 16 ? "AVX-512, which this processor lacks" : "AVX2, which this processor lacks");
}
#endif

}  // namespace

#pragma GCC visibility push(default)
extern "C" {

void lammpsplugin_init(LAMMPS *lmp, void *handle, void (*add)(Registration *, LAMMPS *)) {
  // LAMMPS's classes differ in layout between its versions, sizes of integers and kinds of MPI.
  char mpi[1 << 14];
  int length;
  MPI_Get_library_version(mpi, &length);
  const bool has_ids = lammps_extract_setting(lmp, "tagint") == sizeof(tagint);
  if (lammps_version(lmp) != LAMMPS_DATE || !has_ids) refuse("another version or build of LAMMPS");
  if (std::is_pointer_v<MPI_Comm> != bool(std::strstr(mpi, "Open MPI"))) refuse("another kind of MPI");
  Registration pair{nullptr, "pair", "mlip", "pair_style mlip", "mlip", (void *)new_pair, handle};
  Registration fix{nullptr, "fix", "mlip/watch", "fix mlip/watch", "mlip", (void *)new_watch, handle};
  add(&pair, lmp), add(&fix, lmp), note_commands(lmp);
}

void mlip_install(LAMMPS *lmp, const char *(*function)(void *, Call *)) {
  callback = function;
  failure.clear();
  add_styles(lmp);
  (*lmp->input->command_map)["mlip_add_style"] = [](LAMMPS *lmp) -> Command * { return new AddStyles(lmp); };
}

void mlip_exchange(PairMLIP *pair, double *values, int columns, int is_forward, int are_floats) {
  pair->exchange(values, columns, is_forward, are_floats);
}

void mlip_gather(char *mine, char *all, int bytes) {
  MPI_Allgather(mine, bytes, MPI_CHAR, all, bytes, MPI_CHAR, MPI_COMM_WORLD);
}

const char *mlip_failure() { return failure.c_str(); }

void mlip_abort(int status) { MPI_Abort(MPI_COMM_WORLD, status); }
}
