#include "check/journal.hpp"

#include <iomanip>
#include <iostream>

#include "base/os/file.hpp"
#include "base/text.hpp"

namespace peerheap::tool {

Journal::Journal(const CheckOptions& options, Findings setting, PrivateNames names, bool reports)
    : options_(options), names_(std::move(names)), reports_(reports), findings_(std::move(setting)) {}

Journal::~Journal() {
  {
    const std::scoped_lock lock(mutex_);
    ended_ = true;
  }
  changed_.notify_all();
  watcher_.join();
}

void Journal::begin(std::string check, Outcome if_late) {
  // Rank 0 must be the first to end, since a launcher may kill the rest of a job when one rank does.
  const std::chrono::seconds head_start(reports_ ? 0 : 3);
  const std::scoped_lock lock(mutex_);
  if_late_ = {std::move(check), if_late,
              text("it had not ended after ", seconds(options_.deadline), "; see --deadline")};
  due_ = os::Clock::now() + options_.deadline + head_start;
  changed_.notify_all();
}

void Journal::note(Finding finding) {
  const std::scoped_lock lock(mutex_);
  if_late_.reset();
  add(std::move(finding));
}

void Journal::update(const std::function<void(Findings&)>& change) {
  const std::scoped_lock lock(mutex_);
  change(findings_);
}

std::size_t Journal::failures() {
  const std::scoped_lock lock(mutex_);
  return findings_.failures();
}

int Journal::report() {
  const std::scoped_lock lock(mutex_);
  if_late_.reset();
  return write_report();
}

void Journal::watch() {
  std::unique_lock lock(mutex_);
  while (!ended_ && !(if_late_ && os::Clock::now() >= due_))
    if_late_ ? (void)changed_.wait_until(lock, os::Clock::time_point(due_)) : changed_.wait(lock);
  if (ended_ || !if_late_) return;
  try {
    add(*if_late_);
    std::_Exit(write_report());
  } catch (const std::exception& error) {
    std::cerr << text("peerheap: ", error.what(), '\n');
    std::_Exit(1);
  }
}

void Journal::add(Finding finding) {
  finding.detail = names_.hidden(finding.detail);
  if (reports_) {
    std::cerr << text(std::setiosflags(std::ios::left), std::setw(9), to_string(finding.outcome), finding.check, ": ",
                      finding.detail, '\n');
  }
  findings_.checks.push_back(std::move(finding));
}

int Journal::write_report() {
  if (!reports_) return 0;
  findings_.nccl = names_.hidden(findings_.nccl);
  std::cout << (options_.json ? to_json(findings_) : to_text(findings_)) << std::flush;
  os::replace_file(options_.output, to_html(findings_));
  std::cerr << "The report is in " + options_.output + '\n';
  return findings_.failures() == 0 ? 0 : 1;
}

}  // namespace peerheap::tool
