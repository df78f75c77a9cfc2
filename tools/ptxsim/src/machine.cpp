// Runs a grid: warps are scheduled in random order, and asynchronous copies complete at random legal times.
#include "machine.h"

#include <cxxabi.h>

#include <algorithm>
#include <climits>
#include <cstring>
#include <list>
#include <set>
#include <utility>

#include "register_pool.h"

namespace {

int get_env_int(const char* name, int fallback) { return getenv(name) ? atoi(getenv(name)) : fallback; }

std::string demangle(const std::string& symbol) {
  char* text = abi::__cxa_demangle(symbol.c_str(), nullptr, nullptr, nullptr);
  std::string name = text ? text : symbol;
  free(text);
  return name.substr(0, 240);
}

std::string format_location(Warp& warp, int pc) {
  const Instruction& instruction = get_grid(warp).kernel.code[pc];
  std::ostringstream text;
  text << "\n  block (" << warp.block->id[0] << "," << warp.block->id[1] << "," << warp.block->id[2] << ") warp "
       << warp.index << ": " << instruction.text
       << (instruction.source.empty() ? "" : "\n    at " + instruction.source);
  return text.str();
}

Dim3 unflatten(u64 i, Dim3 d) { return {u32(i % d[0]), u32(i / d[0] % d[1]), u32(i / d[0] / d[1])}; }

u64 read_special_register(const std::string& name, Warp& warp, u32 lane) {
  const Grid& grid = get_grid(warp);
  const Block& b = *warp.block;
  const std::string_view base = std::string_view(name).substr(1, name.find('.') - 1);
  const int axis = name.find('.') == name.npos ? 0 : name.back() - 'x';
  if (base == "tid") return unflatten(warp.index * 32 + lane, grid.block)[axis];
  if (base == "ntid") return grid.block[axis];
  if (base == "ctaid") return b.id[axis];
  if (base == "nctaid") return grid.size[axis];
  if (base == "laneid") return lane;
  if (base == "warpid") return warp.index;
  if (base == "clusterid") return b.id[axis] / grid.cluster[axis];
  if (base == "nclusterid") return grid.size[axis] / grid.cluster[axis];
  if (base == "cluster_ctaid") return b.id[axis] % grid.cluster[axis];
  if (base == "cluster_nctaid") return grid.cluster[axis];
  if (base == "cluster_ctarank") return b.rank;
  if (base == "cluster_nctarank") return count_elements(grid.cluster);
  if (base == "dynamic_smem_size") return grid.dynamic_shared;
  if (base == "nsmid") return get_device().sm_count;
  if (base == "smid") return b.id[0] % get_device().sm_count;
  if (base == "lanemask_eq") return 1u << lane;
  if (base == "lanemask_lt") return (1u << lane) - 1;
  if (base == "lanemask_le") return (2u << lane) - 1;
  if (base == "lanemask_gt") return u32(-2u << lane);
  if (base == "lanemask_ge") return u32(-1u << lane);
  if (base == "envreg1" || base == "envreg2") return u32(grid.workspace >> (base == "envreg1" ? 32 : 0));
  if (base.starts_with("clock") || base.starts_with("globaltimer") || base.starts_with("envreg")) return 0;
  throw_fault("not modelled: special register ", name);
}

int get_min_pc(const Warp& warp, u32 lanes) {
  int min_pc = INT_MAX;
  for (int lane = 0; lane < 32; ++lane) min_pc = std::min(min_pc, warp.pc[lane] | (lanes >> lane & 1 ? 0 : INT_MAX));
  return min_pc;
}

// A register that a wgmma still writes may be moved, which ptxas folds away, but not used.
void check_accumulators(Warp& warp, const Instruction& instruction) {
  const std::string_view name = instruction.name;
  if (name == "wgmma") return;
  u32 group = 0;
  for (size_t i = name == "mov"; i < instruction.operands.size(); ++i)
    for (int r : instruction.operands[i].regs) group = std::max(group, warp.pending_wgmma[r]);
  if (name == "mov")
    for (int r : instruction.operands[0].regs) warp.pending_wgmma[r] = r == 1 ? 0 : group;
  else if (group > warp.completed_wgmma_groups) throw_fault("an accumulator is used before wgmma.wait_group covers it");
}

// A round ends where a warp first uses a value from global memory: all its loads until then are in flight together.
// A move or integer extension of such a value does not count as a use, since ptxas folds them into the load.
void count_load_rounds(Warp& warp, const Instruction& instruction) {
  const std::string_view name = instruction.name;
  const bool loads = (name == "ld" || name == "atom") && instruction.has_modifier("global");
  if (warp.has_pending_load.empty() && !loads) return;
  warp.has_pending_load.resize(get_grid(warp).kernel.regs);

  const bool forwards_value = name == "mov" || (name == "cvt" && !instruction.types[0].is_float());
  bool uses_loaded = false;
  for (size_t i = loads || forwards_value; i < instruction.operands.size(); ++i)
    for (int r : instruction.operands[i].regs) uses_loaded |= warp.has_pending_load[r];
  if (uses_loaded && !forwards_value) {
    ++warp.load_rounds;
    warp.has_pending_load.assign(loads ? warp.has_pending_load.size() : 0, false);
  }
  if (loads || (forwards_value && uses_loaded))
    for (int r : instruction.operands[0].regs) warp.has_pending_load[r] = true;
}

// ptxas starts a kernel with what its launch bounds allow, or with its largest setmaxnreg if that is less.
// Without such bounds it drops every setmaxnreg; the result is then 0.
u32 get_entry_register_count(const Kernel& k) {
  u32 bound = 256, largest = 0;
  if (k.directives.contains("maxnreg")) bound = k.directives.at("maxnreg")[0];
  else if (!k.directives.contains("minnctapersm")) return 0;
  else
    for (const char* name : {"maxntid", "reqntid"})
      if (k.directives.contains(name))
        bound = std::min<u64>(
            256, 512 / ((count_elements(get_directive(k, name, {})) + 127) / 128 * k.directives.at("minnctapersm")[0]) /
                     8 * 8);
  for (const Instruction& instruction : k.code)
    if (instruction.name == "setmaxnreg")
      largest = std::max<u64>(largest, std::ranges::find(k.presets, instruction.reg(0), &Preset::reg)->value);
  return k.hardware_register_count ? k.hardware_register_count : std::min(bound, largest);
}

RegisterPool& get_register_pool(int register_count) {
  static auto* pool = new std::unique_ptr<RegisterPool>;
  if (!*pool || (*pool)->get_register_count() < register_count) *pool = std::make_unique<RegisterPool>(register_count);
  return **pool;
}

class Scheduler {
 public:
  explicit Scheduler(Grid& grid)
      : grid_(grid),
        kernel_(grid.kernel),
        entry_regs_(get_entry_register_count(kernel_)),
        pool_(get_register_pool(kernel_.regs)) {
    grid_.is_executed.assign(kernel_.code.size(), false);
    for (int a = 0; a < 3; ++a) clusters_[a] = grid_.size[a] / grid_.cluster[a];
    dynamic_start_ = (kSharedStart + kernel_.static_shared + kernel_.dynamic_align - 1) / kernel_.dynamic_align *
                     kernel_.dynamic_align;
  }

  ~Scheduler() {
    std::vector<bool> is_used(kernel_.regs);
    is_used[0] = is_used[1] = true;
    for (const Preset& preset : kernel_.presets) is_used[preset.reg] = true;
    for (size_t pc = 0; pc < kernel_.code.size(); ++pc)
      if (grid_.is_executed[pc])
        for (const Operand& operand : kernel_.code[pc].operands)
          for (int r : operand.regs) is_used[r] = true;
    pool_.reset_files(is_used);
  }

  void run() {
    auto& random = get_device().random;
    const int free_sms = get_device().sm_count - get_env_int("PTXSIM_BUSY_SMS", 0);
    const size_t clusters_per_wave = std::max<size_t>(1, free_sms / count_elements(grid_.cluster));
    const size_t capacity =
        clusters_per_wave * get_device().compute_occupancy(kernel_, count_elements(grid_.block), grid_.dynamic_shared);
    for (int idle_rounds = 0, completion_policy = 0, round = 0;
         started_ < count_elements(clusters_) || !resident_.empty(); ++round) {
      while (resident_.size() < clusters_per_wave && started_ < count_elements(clusters_)) start();
      if (round % 64 == 0)
        completion_policy = random() % 3;  // copies complete 0: when all warps block, 1: at random, 2: at once
      const u64 previous_progress = grid_.progress;
      std::shuffle(warps_.begin(), warps_.end(), random);
      for (Warp* warp : warps_) {
        const bool is_long_time_slice = random() % 2;  // a warp that uses a whole long time slice is not polling
        if (warp->active_lanes && warp->run(is_long_time_slice ? 20000 : 1 + random() % 200) && is_long_time_slice)
          ++grid_.progress;
        while (!grid_.in_flight.empty() && (completion_policy == 2 || (completion_policy == 1 && random() % 8 == 0)))
          complete_random_copy();
      }
      retire_clusters();
      idle_rounds = grid_.progress == previous_progress ? idle_rounds + 1 : 0;
      if (idle_rounds && !grid_.in_flight.empty())
        for (size_t n = 1 + grid_.in_flight.size() / 4; n--; idle_rounds = 0) complete_random_copy();
      else if (idle_rounds > 100 && resident_.size() < capacity && started_ < count_elements(clusters_))
        start(), idle_rounds = 0;
      else if (idle_rounds > 5000) report_deadlock();
    }
  }

 private:
  struct Registers {
    u64* values;
    std::vector<u32> pending;
  };

  void complete_random_copy() {
    auto it = grid_.in_flight.begin() + get_device().random() % std::min<size_t>(grid_.in_flight.size(), 8);
    auto complete = std::move(it->second);
    grid_.in_flight.erase(it);
    complete();
  }

  void start() {
    Cluster& cluster = resident_.emplace_back(Cluster{&grid_});
    const Dim3 origin = unflatten(started_++, clusters_);
    const u32 threads = count_elements(grid_.block);
    for (u32 rank = 0; rank < count_elements(grid_.cluster); ++rank) {
      Block& b = cluster.blocks.emplace_back(Block{&cluster, unflatten(rank, grid_.cluster), rank});
      for (int a = 0; a < 3; ++a) b.id[a] += origin[a] * grid_.cluster[a];
      b.shared.assign(dynamic_start_ + grid_.dynamic_shared, 0xFF);  // NaN in every float format
      b.words.resize(b.shared.size() / 4 + 1);
      b.warps.resize(b.active_warp_count = (threads + 31) / 32);
      for (u32 i = 0; i < b.active_warp_count; ++i) start(b, i, std::min(32u, threads - 32 * i));
      cluster.active_thread_count += threads;
    }
  }

  void start(Block& b, int index, u32 lanes) {
    Warp& warp = b.warps[index];
    warp.block = &b, warp.index = index, warp.active_lanes = kAllLanes >> (32 - lanes), warp.max_regs = entry_regs_;
    if (free_files_.empty()) free_files_.push_back({pool_.allocate_file()});
    Registers& file = files_[&warp] = std::move(free_files_.back());
    free_files_.pop_back();
    file.pending.assign(kernel_.regs, 0);
    warp.regs = file.values, warp.pending_wgmma = file.pending.data();
    std::fill_n(warp.reg(0), 32, 0);
    for (Thread& t : warp.threads) t.local.assign(kernel_.local_bytes, 0xFF);
    for (const Preset& p : kernel_.presets) {
      const u64 address = b.rank << 24 | (p.kind == Preset::shared ? kSharedStart + p.value : dynamic_start_);
      if (p.kind != Preset::special) std::fill_n(warp.reg(p.reg), 32, p.kind == Preset::constant ? p.value : address);
      else
        for (u32 lane = 0; lane < 32; ++lane) warp.reg(p.reg)[lane] = read_special_register(p.name, warp, lane);
    }
    warps_.push_back(&warp);
  }

  void retire_clusters() {
    resident_.remove_if([&](Cluster& c) {
      if (c.active_thread_count) return false;
      std::erase_if(warps_, [&](Warp* warp) { return warp->block->cluster == &c; });
      std::erase_if(grid_.in_flight, [&](auto& copy) { return copy.first == &c; });
      for (Block& b : c.blocks) {
        grid_.stats.flops += b.flops;
        grid_.stats.max_block_flops = std::max(grid_.stats.max_block_flops, b.flops);
        for (Warp& warp : b.warps) {
          grid_.stats.load_rounds = std::max(grid_.stats.load_rounds, warp.load_rounds);
          free_files_.push_back(std::move(files_.extract(&warp).mapped()));
        }
      }
      return true;
    });
  }

  [[noreturn]] void report_deadlock() {
    std::string report;
    std::set<int> reported_pcs;
    for (Warp* warp : warps_) FOR_LANES(lane, warp->active_lanes) {
        int pc = warp->pc[lane];
        if (pc && kernel_.code[pc - 1].name == "mbarrier") --pc;
        if (reported_pcs.insert(pc).second) report += format_location(*warp, pc);
      }
    throw_fault("deadlock; threads wait at:", report);
  }

  Grid& grid_;
  Kernel& kernel_;
  Dim3 clusters_;
  u32 entry_regs_, dynamic_start_;
  RegisterPool& pool_;
  u64 started_ = 0;
  std::list<Cluster> resident_;
  std::vector<Warp*> warps_;
  std::map<Warp*, Registers> files_;
  std::vector<Registers> free_files_;
};

void write_stats(const Grid& grid) {
  const Stats& s = grid.stats;
  FILE* file = fopen(get_device().stats_path, "a");
  if (!file) throw_fault("cannot write ", get_device().stats_path);
  std::ostringstream line;
  line << "{\"kernel\": \"" << demangle(grid.kernel.name) << "\", \"blocks\": " << count_elements(grid.size)
       << ", \"threads\": " << count_elements(grid.block)
       << ", \"shared_bytes\": " << grid.kernel.static_shared + grid.dynamic_shared
       << ", \"warp_instructions\": " << s.instructions << ", \"tensor_flops\": " << s.flops
       << ", \"busiest_block_flops\": " << s.max_block_flops << ", \"bytes_loaded\": " << s.loaded
       << ", \"bytes_stored\": " << s.stored << ", \"load_rounds\": " << s.load_rounds
       << ", \"preceding_memsets\": " << std::exchange(get_device().memset_count, 0)
       << ", \"sector_use\": " << (s.sectors ? s.sector_bytes_used / (32.0 * s.sectors) : 1)
       << ", \"bank_conflict_factor\": " << (s.wavefronts ? double(s.wavefronts) / s.ideal_wavefronts : 1) << "}\n";
  fputs(line.str().c_str(), file);
  fclose(file);
}

}  // namespace

Device& get_device() {
  static Device* d = [] {
    const int arch = get_env_int("PTXSIM_ARCH", 90);
    const u32 kib = arch == 75 ? 64 : arch == 80 ? 163 : arch == 90 || arch == 100 ? 227 : 99;
    return new Device{.arch = arch,
                      .sm_count = get_env_int("PTXSIM_SMS", 4),
                      .max_shared = kib * 1024,
                      .random = std::mt19937_64(get_env_int("PTXSIM_SEED", 0)),
                      .stats_path = getenv("PTXSIM_STATS")};
  }();
  return *d;
}

int Device::compute_occupancy(const Kernel& kernel, u32 threads, u32 dynamic_shared) const {
  const u32 warps = (threads + 31) / 32, warps_with_registers = 512 / std::max(kernel.hardware_register_count, 8u) * 4;
  return std::min({get_max_threads() / 32 / warps, warps_with_registers / warps, 16u,
                   (max_shared + 1024) / (kernel.static_shared + dynamic_shared + 1024)});
}

Dim3 get_directive(const Kernel& kernel, const char* name, Dim3 fallback) {
  if (!kernel.directives.contains(name)) return fallback;
  Dim3 d{1, 1, 1};
  std::ranges::copy(kernel.directives.at(name), d.begin());
  return d;
}

// Runs the lanes with the lowest pc until all have blocked or exited. Returns whether work is left.
bool Warp::run(int budget) {
  Grid& grid = get_grid(*this);
  std::vector<Instruction>& code = grid.kernel.code;
  blocked_lanes = 0, block->running_warp = index;
  get_device().is_before_grid_dependency = grid.is_dependent_launch && !block->has_waited_for_grid;
  const bool collects_stats = get_device().stats_path;
  try {
    while (active_lanes & ~blocked_lanes) {
      if (budget <= 0) return true;
      at = get_min_pc(*this, active_lanes & ~blocked_lanes);
      const u32 group = active_lanes & select_lanes([&](int lane) { return pc[lane] == at; });
      const int join_pc = get_min_pc(*this, active_lanes & select_lanes([&](int lane) { return pc[lane] > at; }));
      blocked_lanes &= ~group;
      for (bool ends_run = false; !ends_run; ++at, --budget) {
        Instruction& instruction = code[at];
        u32 lanes = group;
        if (instruction.guard >= 0) {
          const u32 true_lanes = select_lanes([guard = reg(instruction.guard)](int lane) { return guard[lane] & 1; });
          lanes &= instruction.guard_negated ? ~true_lanes : true_lanes;
        }
        if (lanes && !instruction.exec)
          for (auto compile : {compile_control, compile_async, compile_matrix, compile_memory, compile_arithmetic})
            if ((instruction.exec = compile(instruction))) break;
        ends_run = (lanes && instruction.may_yield) || at + 1 == join_pc;
        if (ends_run) set_pc(group, at + 1);
        ++grid.stats.instructions;
        if (!lanes) continue;
        if (!instruction.exec) throw_fault("not modelled");
        if (wgmmas.committed > completed_wgmma_groups || !wgmmas.open.empty()) check_accumulators(*this, instruction);
        if (collects_stats) count_load_rounds(*this, instruction);
        grid.is_executed[at] = true;
        instruction.exec(*this, lanes);
        if (instruction.synchronizes) sync_epoch = block->epoch++;
      }
    }
  } catch (const Fault& f) {
    throw_fault(f.what(), format_location(*this, at));
  }
  return false;
}

void Grid::run(void** arguments) {
  std::vector<u8> params(kernel.param_bytes);
  for (size_t i = 0; i < kernel.params.size(); ++i)
    memcpy(&params[kernel.params[i].offset], arguments[i], kernel.params[i].size);
  get_device().map(params.data(), params.size(), true, "kernel parameters", kParamStart);
  try {
    Scheduler(*this).run();
  } catch (const Fault& f) {
    get_device().is_before_grid_dependency = false;
    throw_fault(f.what(), "\n  kernel ", demangle(kernel.name));
  }
  get_device().is_before_grid_dependency = false;
  if (get_device().stats_path) write_stats(*this);
}
