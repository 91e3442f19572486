// The library's memory and files, each given back when its owner goes.
#pragma once

#include <sys/stat.h>
#include <unistd.h>

#include <cstddef>
#include <cstdint>
#include <span>
#include <string>

namespace holdall {

// Pages straight from the system: zeros, or a stretch of a file to read.
class Pages {
 public:
  explicit Pages(size_t bytes);
  Pages(int descriptor, int64_t offset, size_t bytes);
  Pages(const Pages&) = delete;
  ~Pages();

  std::byte* data() const { return start_ + lead_; }
  size_t size() const { return bytes_; }

  // False if the system cannot say that these bytes are readable, in which case touching them might kill the process.
  bool page_in(size_t offset, size_t bytes) const;

 private:
  size_t length() const { return lead_ + bytes_ + (bytes_ == 0); }

  size_t lead_, bytes_;
  std::byte* start_;
};

class Descriptor {
 public:
  explicit Descriptor(int number) : number_(number) {}
  Descriptor(const Descriptor&) = delete;
  ~Descriptor() {
    if (number_ >= 0) close(number_);
  }

  operator int() const { return number_; }

 private:
  const int number_;
};

// A file of the exported folder. It stays open, so that renaming, deleting or replacing it later changes nothing.
class ModelFile {
 public:
  explicit ModelFile(std::string path);

  const std::string& path() const { return path_; }
  int descriptor() const { return descriptor_; }
  int64_t size() const { return opened_.st_size; }

  // Returns 0, or an error for `fail`.
  int try_read(std::span<std::byte> into, int64_t offset) const;
  void read(std::span<std::byte> into, int64_t offset) const;
  [[noreturn]] void fail(int code) const;

  // Reading a mapping past its file's end would kill the process.
  void require_unchanged() const;

 private:
  const std::string path_;
  const Descriptor descriptor_;
  struct stat opened_;
};

// A file with no name and with its space reserved, which the system frees however the process ends.
class SpillFile {
 public:
  // An empty `folder` is the user's cache folder.
  SpillFile(const std::string& folder, int64_t bytes);

  int descriptor() const { return descriptor_; }

  // A forked child would share the file with its parent.
  bool serves(int64_t bytes) const { return bytes <= bytes_ && process_ == getpid(); }
  [[noreturn]] void fail(const std::string& why) const;

 private:
  int open_nameless() const;

  const std::string folder_;
  const Descriptor descriptor_;
  const int64_t bytes_;
  const pid_t process_ = getpid();
};

}  // namespace holdall
