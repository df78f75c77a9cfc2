// The memory of the warps' registers.
#pragma once

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <system_error>
#include <vector>

#include "ptx.h"

// Every bit of every register is set when a launch starts. A kernel with many variants declares far more registers than
// one launch uses, so each file is a copy-on-write mapping of one image, and only written pages take memory. Launches
// reuse the files, since page faults cost more than resetting the used registers.
class RegisterPool {
 public:
  explicit RegisterPool(int register_count)
      : register_count_(register_count), image_(memfd_create("ptxsim registers", MFD_CLOEXEC)) {
    const std::vector<u8> ones(get_file_bytes(), 0xFF);
    if (write(image_, ones.data(), ones.size()) != ssize_t(ones.size()))
      throw std::system_error(errno, std::generic_category(), "cannot write the register image");
  }
  RegisterPool(const RegisterPool&) = delete;
  RegisterPool& operator=(const RegisterPool&) = delete;
  ~RegisterPool() {
    for (u64* file : files_) munmap(file, get_file_bytes());
    close(image_);
  }

  int get_register_count() const { return register_count_; }

  // The file is valid until reset_files.
  u64* allocate_file() {
    if (used_file_count_ == files_.size()) {
      void* file = mmap(nullptr, get_file_bytes(), PROT_READ | PROT_WRITE, MAP_PRIVATE, image_, 0);
      if (file == MAP_FAILED) throw std::system_error(errno, std::generic_category(), "cannot map a register file");
      files_.push_back(static_cast<u64*>(file));
    }
    return files_[used_file_count_++];
  }

  // Frees every file. `is_used` must include each register that was written since the last call.
  void reset_files(const std::vector<bool>& is_used) {
    std::vector<size_t> offsets;
    for (size_t reg = 0; reg < is_used.size(); ++reg)
      if (is_used[reg]) offsets.push_back(reg * 32);
    for (; used_file_count_ > 0; --used_file_count_)
      for (size_t offset : offsets) std::fill_n(files_[used_file_count_ - 1] + offset, 32, ~u64{0});
  }

 private:
  size_t get_file_bytes() const { return register_count_ * 32 * sizeof(u64); }

  int register_count_;
  int image_;
  std::vector<u64*> files_;
  size_t used_file_count_ = 0;
};
