//! The commands. Each takes its parsed arguments, calls into the crates, and prints the result.

mod apps;
mod audit_log;
mod backup;
mod benchmark;
mod boot;
mod check;
mod data;
mod db;
mod demo;
mod dispatch;
mod doctor;
mod exec;
mod explain;
mod homes;
mod images;
mod imports;
mod init;
mod instances;
mod leaktest;
mod logs;
mod manual;
mod nodes;
mod person_rows;
mod relations;
mod releases;
mod run;
mod serve;
mod tokens;
mod users;

pub use dispatch::dispatch;
