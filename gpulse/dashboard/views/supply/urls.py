from django.urls import path

from gpulse.dashboard.views.supply import cost, gpus, placement, prices

urlpatterns = [
    path("supply", gpus.page, name="supply"),
    path("placement", placement.page, name="placement"),
    path("cost", cost.page, name="cost"),
    path("cost/prices", prices.page, name="prices"),
]
