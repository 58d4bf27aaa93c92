"""Views of plans and runs for people."""

from partition.report.bench import bench_view
from partition.report.page import plan_page
from partition.report.runs_html import runs_page
from partition.report.runs_terminal import runs_view
from partition.report.terminal import plan_view, show
