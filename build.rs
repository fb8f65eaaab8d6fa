//! `sqlx::migrate!` embeds the migrations, but cannot tell cargo to watch their directory.

fn main() {
    println!("cargo::rerun-if-changed=migrations");
}
