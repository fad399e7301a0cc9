"""The URLs of the benchmark pages."""

from django.urls import path
from django.views.decorators.http import require_safe

from gpulse.dashboard.views.benchmarks import views
from gpulse.dashboard.views.benchmarks.live_pages import RUN, RUNS
from gpulse.dashboard.views.live_pages import show

urlpatterns = [
    path("benchmarks", require_safe(show), {"live_page": RUNS}, name="benchmarks"),
    path("benchmarks/new", views.start, name="start-benchmark"),
    path("benchmarks/upload", views.upload_file, name="upload-benchmark"),
    path("benchmarks/compare", views.compare, name="compare-benchmarks"),
    path("benchmarks/<int:id>", require_safe(show), {"live_page": RUN}, name="benchmark"),
    path("benchmarks/<int:id>/cancel", views.cancel, name="cancel-benchmark"),
    path("benchmarks/<int:id>/delete", views.delete, name="delete-benchmark"),
]
