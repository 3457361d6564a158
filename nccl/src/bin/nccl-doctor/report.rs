//! What was found, as text or JSON.

use std::fmt::{self, Display};
use std::io::Write;

use serde_json::{Map, Value, json};

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Status {
    Skipped,
    Ok,
    Warning,
    Problem,
}

impl Status {
    fn name(self) -> &'static str {
        match self {
            Self::Skipped => "skipped",
            Self::Ok => "ok",
            Self::Warning => "warning",
            Self::Problem => "problem",
        }
    }
}

/// Something that is wrong, and what to do about it.
struct Finding {
    status: Status,
    message: String,
    fix: String,
}

/// One thing that was looked at.
pub struct Check {
    name: &'static str,
    summary: String,
    is_skipped: bool,
    details: Vec<String>,
    findings: Vec<Finding>,
    /// The same facts for programs.
    data: Map<String, Value>,
}

impl Check {
    pub fn new(name: &'static str, summary: impl Display) -> Self {
        Self {
            name,
            summary: summary.to_string(),
            is_skipped: false,
            details: Vec::new(),
            findings: Vec::new(),
            data: Map::new(),
        }
    }

    pub fn skipped(name: &'static str, why: &str) -> Self {
        Self {
            is_skipped: true,
            ..Self::new(name, why)
        }
    }

    pub fn details(mut self, lines: impl IntoIterator<Item = impl Display>) -> Self {
        self.details
            .extend(lines.into_iter().map(|line| line.to_string()));
        self
    }

    pub fn data(mut self, key: &str, value: impl Into<Value>) -> Self {
        self.data.insert(key.into(), value.into());
        self
    }

    pub fn warning(self, message: impl Display, fix: impl Display) -> Self {
        self.found(Status::Warning, message.to_string(), fix.to_string())
    }

    pub fn problem(self, message: impl Display, fix: impl Display) -> Self {
        self.found(Status::Problem, message.to_string(), fix.to_string())
    }

    fn found(mut self, status: Status, message: String, fix: String) -> Self {
        self.findings.push(Finding {
            status,
            message,
            fix,
        });
        self
    }

    pub fn has_problem(&self) -> bool {
        self.status() == Status::Problem
    }

    fn status(&self) -> Status {
        let worst = self.findings.iter().map(|finding| finding.status).max();
        worst.unwrap_or(if self.is_skipped {
            Status::Skipped
        } else {
            Status::Ok
        })
    }

    fn to_json(&self) -> Value {
        let finding = |Finding {
                           status,
                           message,
                           fix,
                       }: &Finding| {
            json!({ "status": status.name(), "message": message, "fix": fix })
        };
        json!({
            "name": self.name,
            "status": self.status().name(),
            "summary": self.summary,
            "details": self.details,
            "findings": Vec::from_iter(self.findings.iter().map(finding)),
            "data": self.data,
        })
    }
}

impl Display for Check {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut lines = vec![format!("{}: {}", self.name.replace('_', " "), self.summary)];
        lines.extend(self.details.iter().cloned());
        for Finding {
            status,
            message,
            fix,
        } in &self.findings
        {
            lines.extend([
                format!("{}: {message}", status.name()),
                format!("fix: {fix}"),
            ]);
        }
        // Files and variables could otherwise drive the terminal.
        let is_harmful = |c: char| c.is_control() && c != '\n';
        let text = lines.join("\n").replace(is_harmful, "\u{fffd}");
        let label = format!("[{}]", self.status().name());
        writeln!(f, "{label:<10}{}", text.replace('\n', "\n            "))
    }
}

pub struct Report {
    checks: Vec<Check>,
    is_json: bool,
    printed: usize,
    /// Other ranks print to the same place, so the report must come in one piece.
    is_held_back: bool,
}

impl Report {
    pub fn new(is_json: bool, is_held_back: bool) -> Self {
        Self {
            checks: Vec::new(),
            is_json,
            printed: 0,
            is_held_back,
        }
    }

    /// Text comes at once, so that it shows how far things got if the driver hangs.
    pub fn add(&mut self, check: Check) {
        if !self.is_json && !self.is_held_back {
            print(&check.to_string());
            self.printed += 1;
        }
        self.checks.push(check);
    }

    /// Prints the rest, and tells whether all is well.
    pub fn finish(self) -> bool {
        let findings = self.checks.iter().flat_map(|check| &check.findings);
        let problems = findings
            .filter(|finding| finding.status == Status::Problem)
            .count();
        if self.is_json {
            let document = json!({
                "format": "nccl-doctor-report",
                "version": 1,
                "ok": problems == 0,
                "checks": Vec::from_iter(self.checks.iter().map(Check::to_json)),
            });
            print(&format!("{document}\n"));
        } else {
            let rest = String::from_iter(self.checks[self.printed..].iter().map(Check::to_string));
            print(&format!("{rest}\n{} found\n", counted(problems, "problem")));
        }
        problems == 0
    }
}

/// A reader that has gone, as `head` does, is no error.
fn print(text: &str) {
    let mut out = std::io::stdout().lock();
    let _ = out.write_all(text.as_bytes()).and_then(|()| out.flush());
}

pub fn counted(count: usize, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}
