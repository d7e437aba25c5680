//! A verdict as JUnit XML.

use anyhow::Result;
use quick_junit::{NonSuccessKind, Report, TestCase, TestCaseStatus, TestSuite};

use super::visible;
use crate::{Check, Verdict};

fn case(check: &Check) -> TestCase {
    let [value, limit] = check.figures();
    let figures = (!value.is_empty()).then(|| format!("{value} against a limit of {limit}"));
    let message = figures.into_iter().chain((!check.detail.is_empty()).then(|| visible(&check.detail)));
    let (message, mut status) = (message.collect::<Vec<_>>().join("; "), TestCaseStatus::success());
    if !check.passed {
        let blame: Vec<_> = check.blame.iter().map(|suspect| format!("{}: {}", suspect.name, suspect.reason)).collect();
        status = TestCaseStatus::non_success(NonSuccessKind::Failure);
        status.set_message(&message).set_description(blame.join("\n"));
    }
    let mut case = TestCase::new(&check.name, status);
    case.set_classname("latentq.gate").set_system_out(message);
    case
}

impl Verdict {
    /// JUnit XML with a test case for each check, and no times.
    pub fn junit(&self) -> Result<String> {
        let (mut report, mut suite) = (Report::new("latentq gate"), TestSuite::new(visible(&self.candidate)));
        suite.add_test_cases(self.checks.iter().map(case));
        Ok(report.add_test_suite(suite).to_string()?)
    }
}
